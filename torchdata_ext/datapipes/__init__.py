"""Sources and pipes, one to a file. Import them from ``torchdata_ext``."""
