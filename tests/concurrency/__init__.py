"""Several samples in flight in one process: on threads, and on an event loop."""
