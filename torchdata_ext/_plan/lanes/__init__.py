"""Lanes: each worker makes whole batches in turn, from an order or from a stream of its own."""
