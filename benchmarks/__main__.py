"""Run the workloads of a configuration file, and print one table. Exits with 1 if we differ from stock."""

from __future__ import annotations

import argparse
import json
import sys
from dataclasses import asdict
from pathlib import Path

import torch
import transformers
import yaml

from hf_nested.bench.harness import run
from hf_nested.bench.results import Result, table
from hf_nested.bench.workloads import Workload, random_parts

LENGTHS = Path(__file__).with_name("lengths.json")


def read_workloads(path: Path) -> list[Workload]:
    config = yaml.safe_load(path.read_text(encoding="utf-8-sig"))
    return [Workload(**config.get("defaults", {}) | entry) for entry in config["workloads"]]


def measure(workload: Workload, folder: Path | None) -> list[Result]:
    """On the data set's text if `folder` is given, and otherwise on random tokens of its recorded lengths."""
    model = workload.load_model()
    if workload.data and folder and isinstance(workload.model, str):
        with (folder / f"{workload.data}.jsonl").open(encoding="utf-8-sig") as lines:
            parts = workload.tokenized([row[name] for name in workload.fields] for row in map(json.loads, lines))
    else:
        listed = [[length] for length, count in workload.lengths or () for _ in range(count)]
        sizes = json.loads(LENGTHS.read_text())[workload.data] if workload.data else listed
        parts = random_parts(sizes, model.config.vocab_size)
    return run(workload, model, workload.examples(parts, model.config.is_encoder_decoder), progress=True)


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("config", type=Path)
    parser.add_argument(
        "--data", type=Path, help="a folder of JSON Lines files; by default, random tokens of real lengths"
    )
    parser.add_argument("--only", default="", help="run the workloads whose name contains this")
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    options = parser.parse_args(arguments)
    workloads = [workload for workload in read_workloads(options.config) if options.only in workload.name]
    if not workloads:
        parser.error(f"no workload in {options.config} has {options.only!r} in its name")
    on_gpu = any(workload.device != "cpu" for workload in workloads)
    if on_gpu and not torch.cuda.is_available():
        parser.error(f"{options.config} needs a CUDA GPU")

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    results = []
    for workload in workloads:
        results += measure(workload, options.data)
        if options.json:
            options.json.write_text(json.dumps(list(map(asdict, results)), indent=1))
    machine = torch.cuda.get_device_name() if on_gpu else f"{torch.get_num_threads()} CPU threads"
    print(f"{machine}, torch {torch.__version__}, transformers {transformers.__version__}\n\n{table(results)}")
    return int(any(result.is_ours and not result.exact for result in results))


if __name__ == "__main__":
    sys.exit(main())
