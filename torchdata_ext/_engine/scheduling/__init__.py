"""Decides which task goes to which worker, and when. It reads no clock and touches no socket."""
