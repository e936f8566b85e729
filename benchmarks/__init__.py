"""h5prefetch beside its peers, on generated files. Run `python -m benchmarks --help`."""
