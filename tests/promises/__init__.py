"""One suite for each promise. The first file of each runs over the set-ups of `tests/setups.py`."""
