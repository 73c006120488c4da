"""Other kernels and C libraries."""
