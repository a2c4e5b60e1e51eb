"""Whole models, stock and on our kernels: `python -m benchmarks.models`."""
