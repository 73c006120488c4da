"""The questions that ``diagnose()`` asks of a loader's epochs. docs/troubleshooting.md has the thresholds."""
