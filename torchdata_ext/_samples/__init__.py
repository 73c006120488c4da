"""Loads samples and makes batches of them: the sample function, and the ordered maps that run it."""
