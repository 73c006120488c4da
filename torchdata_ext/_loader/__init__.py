"""The DataLoader's side: from torch's arguments to a plan, and that loader's samplers and epochs."""
