"""Runs a plan: the scheduler, its budget, the worker processes and their loop."""
