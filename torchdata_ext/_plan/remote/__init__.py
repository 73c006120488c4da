"""A pool whose batches are loaded by the processes of the user's executor."""
