"""Runs the user's code in whichever process has the job: look-ups, maps, collation and hooks."""
