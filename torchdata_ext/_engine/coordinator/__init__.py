"""Runs on the scheduler's thread: its event loop, and what it does when a worker dies or an epoch ends."""
