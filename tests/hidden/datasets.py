"""Torchdata imports Hugging Face's library wherever it is installed, which slows every script and fork.

With this folder on the path, it seems not to be. The tests that use it run without the folder.
"""

raise ModuleNotFoundError("No module named 'datasets'", name="datasets")
