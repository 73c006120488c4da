"""Runs inside a worker process."""
