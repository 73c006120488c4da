"""Which epoch comes next, for each front: its seeds, its share among the ranks, and its checkpoints."""
