"""Run the workloads of a configuration file, and print one table. Exits with 1 if we differ from stock."""

from __future__ import annotations

import argparse
import os
import sys
from pathlib import Path

import torch
import transformers

from .harness import is_ours, run, table
from .workloads import read_workloads


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("config", type=Path)
    parser.add_argument(
        "--data", type=Path, help="a folder of JSON Lines files; by default, random tokens of real lengths"
    )
    parser.add_argument("--only", default="", help="run the workloads whose name contains this")
    options = parser.parse_args(arguments)
    workloads = [workload for workload in read_workloads(options.config) if options.only in workload.name]
    if not workloads:
        parser.error(f"no workload in {options.config} has {options.only!r} in its name")
    on_gpu = any(workload.device != "cpu" for workload in workloads)
    if on_gpu and not torch.cuda.is_available():
        parser.error(f"{options.config} needs a CUDA GPU")

    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    results = []
    for workload in workloads:
        print(f"running {workload.name}", file=sys.stderr, flush=True)
        results += run(workload, options.data)
    machine = torch.cuda.get_device_name() if on_gpu else f"{torch.get_num_threads()} CPU threads"
    print(f"{machine}, torch {torch.__version__}, transformers {transformers.__version__}\n\n{table(results)}")
    return int(any(is_ours(result.contender) and not result.exact for result in results))


if __name__ == "__main__":
    sys.exit(main())
