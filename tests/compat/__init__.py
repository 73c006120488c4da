"""Other versions of the libraries, and their private names."""
