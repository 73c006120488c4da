"""Runs a part of a graph that can only be read from its start, in whichever process has it."""
