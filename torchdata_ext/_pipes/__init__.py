"""Graphs of DataPipes: reading and rewiring them, the pipes that plans add, and saving their places."""
