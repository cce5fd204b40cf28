"""Every text architecture of transformers, patched, against stock: `python -m benchmarks.sweep`."""
