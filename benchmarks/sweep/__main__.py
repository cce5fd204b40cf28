"""python -m benchmarks.sweep [MODEL_TYPE[:CLASS] ...] [--write docs/models.md]"""

from __future__ import annotations

import argparse
import logging
import os
import re
import sys
import warnings
from pathlib import Path

import transformers

from hf_nested.kernels.cpu_matmul import SETTING

from .architectures import TASKS, architectures, classes
from .outcomes import examine, table


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sweep", description="Patched against stock models.")
    parser.add_argument("types", nargs="*", metavar="MODEL_TYPE[:CLASS]", help="by default, every text architecture")
    parser.add_argument("--head", choices=TASKS, help="every architecture that has this head, with it")
    parser.add_argument("--write", type=Path, metavar="PAGE", help="replace this version's table in a Markdown page")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.types if ":" not in name and name not in architectures()]:
        parser.error(f"{unknown[0]} is not a text architecture of transformers {transformers.__version__}")
    version = ".".join(transformers.__version__.split(".")[:2])
    section = re.compile(rf"(<!-- sweep {version} -->\n).*?(<!-- end -->)", re.DOTALL)
    if arguments.write and not section.search(arguments.write.read_text(encoding="utf-8")):
        parser.error(f"{arguments.write} has no <!-- sweep {version} --> ... <!-- end --> section")

    os.environ[SETTING] = "torch"  # so that every product is counted
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    outcomes = []
    with_head = [":".join(pair) for pair in classes(arguments.head).items()] if arguments.head else None
    for name in arguments.types or with_head or architectures():
        outcomes.append(examine(*name.split(":")))
        print(outcomes[-1], flush=True)
    if arguments.write:
        page = arguments.write.read_text(encoding="utf-8")
        arguments.write.write_text(section.sub(lambda m: f"{m[1]}{table(outcomes)}\n{m[2]}", page), encoding="utf-8")
    return int(any(outcome.faults for outcome in outcomes))


if __name__ == "__main__":
    sys.exit(main())
