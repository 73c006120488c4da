"""The loaders with other libraries."""
