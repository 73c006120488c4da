"""Running the user's code."""
