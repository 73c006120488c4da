"""Buffers and encoding."""
