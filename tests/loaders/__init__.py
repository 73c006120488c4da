"""DataLoader, DataLoader2 and the reading service, as their users see them."""
