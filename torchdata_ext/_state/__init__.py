"""Where an epoch stands, and how a new run or worker gets there: snapshots, cursors and checkpoints."""
