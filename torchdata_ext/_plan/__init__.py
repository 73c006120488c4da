"""Turns a graph into a plan, and says what each part of it computes. Starts nothing."""
