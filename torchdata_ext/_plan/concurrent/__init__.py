"""Which stages run for several samples at once."""
