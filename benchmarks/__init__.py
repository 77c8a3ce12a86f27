"""Benchmarks, by subject. Run each from the repository's root: `python -m benchmarks.compare`."""
