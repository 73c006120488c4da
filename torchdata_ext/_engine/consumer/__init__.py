"""Runs on the caller's thread: starting and ending epochs, taking batches, and loading without workers."""
