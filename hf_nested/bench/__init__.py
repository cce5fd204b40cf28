"""The benchmark harness, behind `hf-nested bench` and the files in configs/benchmarks."""
