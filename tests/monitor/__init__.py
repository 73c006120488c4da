"""The memory monitor and the diagnosis."""
