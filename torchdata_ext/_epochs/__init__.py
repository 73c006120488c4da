"""What the epochs of every front share: their numbers, their ranks, and saving and loading them."""
