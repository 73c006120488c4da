"""The soak: its cases, its run, and the thread that kills. `suites/soak.py` starts it."""
