"""Scheduling, workers and their faults."""
