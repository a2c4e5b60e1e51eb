"""Benchmarks. Run each from the repository root, as in `python -m benchmarks.compare`."""
