"""Torch's `filter` imports pandas wherever it is installed, in each worker anew. See `datasets.py`."""

raise ModuleNotFoundError("No module named 'pandas'", name="pandas")
