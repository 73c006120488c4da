"""What the loaders do differently when another library drives them."""
