"""Moves batches between processes: shared buffers, leases on them, encoding and collation."""
