"""The sources and pipes."""
