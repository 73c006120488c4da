"""Starts, watches and stops worker processes, on behalf of the scheduler's thread."""
