"""Seeds, random generators and permutations. Checkpoints rely on every number that is made here."""
