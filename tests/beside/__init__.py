"""The loader beside other code: interrupts, signals, torch's modes and what torch does to a batch."""
