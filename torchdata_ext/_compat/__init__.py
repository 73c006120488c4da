"""Version differences and private names of other libraries. ``tests/compat`` fails when one changes."""
