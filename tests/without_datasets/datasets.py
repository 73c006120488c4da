"""Hides Hugging Face's library from the tests that do not use it, as if it were not installed.

Torchdata imports it wherever it can, with pandas and Arrow. That slows every script and every fork.
"""

raise ModuleNotFoundError("No module named 'datasets'", name="datasets")
