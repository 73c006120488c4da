"""`python -m torchdata_ext`."""

import sys

from torchdata_ext.cli import main

if __name__ == "__main__":
    sys.exit(main())
