"""The project's own measurements: `python -m benchmarks configs/benchmarks/cpu.yaml`."""
