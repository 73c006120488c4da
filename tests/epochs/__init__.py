"""Seeds for each epoch, ranks and checkpoints."""
