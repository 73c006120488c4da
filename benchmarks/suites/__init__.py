"""The benchmarks, one to a module. Each has a docstring for `--help`, and a `BENCHMARK`."""
