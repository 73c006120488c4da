"""Benchmarks of `VideoFrames`. The package itself runs the one of shuffled single frames."""
