"""The docs, notebooks, benchmarks, demo and layout."""
