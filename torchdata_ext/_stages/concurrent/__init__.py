"""Running the user's code for several samples at once."""
