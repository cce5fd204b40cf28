"""The benchmark harness: `python -m benchmarks configs/benchmarks/cpu.yaml`."""
