"""Find out whether hf_nested is exact on your model, and how much it gains on your data."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

import torch
import transformers

from .bench import BATCH_SIZES, bench
from .check import check


def main(arguments: list[str] | None = None) -> int:
    """Exits with 1 if a patched model differs from stock, and with 2 if the input is at fault."""
    options = _parser().parse_args(arguments)
    transformers.logging.set_verbosity_error()
    try:
        _find(options.model)
        return options.command(options)
    except ModuleNotFoundError as error:
        message = f"this needs {error.name}, which the 'cli' extra installs"
    except UnicodeError:
        message = f"{options.data} is not UTF-8 text; save it with that encoding"
    except (OSError, ValueError) as error:
        message = " ".join(str(error).split())
    print(f"hf-nested: {message}", file=sys.stderr)
    return 2


def _find(model: str) -> None:
    try:
        transformers.AutoConfig.from_pretrained(model, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise ValueError(f"cannot load the model {model}: {str(error).strip().splitlines()[0]}") from error


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="hf-nested", description=__doc__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    checking = commands.add_parser("check", help="compare outputs, gradients and generation with the stock model's")
    timing = commands.add_parser("bench", help="measure speed and peak memory, stock and patched")
    for own, command in ((checking, check), (timing, bench)):
        own.set_defaults(command=command, data=None)
        own.add_argument("model", metavar="MODEL", help="a name on the Hub, or a folder")
        own.add_argument("--device", type=_device, default="cuda" if torch.cuda.is_available() else "cpu")
    add = timing.add_argument
    add(
        "--data",
        help="a .jsonl, .json, .csv, .tsv, .parquet or .txt file, or a data set (default: Python's docstrings)",
    )
    add("--column", action="append", default=[], help="the text's column; give a second for the answers to train on")
    add("--task", choices=list(BATCH_SIZES), help="default: generate if the model can, else encode")
    add("--batch-size", type=_count, metavar="N")
    add("--batches", type=_count, metavar="N", help="how many to time")
    add("--rounds", type=_count, metavar="N", help="how often; the median counts")
    add("--max-length", type=_count, metavar="N", help="cut texts to this many tokens")
    add("--max-new-tokens", type=_count, metavar="N", default=32)
    add("--dtype", choices=["float32", "bfloat16", "float16"], default="float32")
    add("--json", action="store_true", help="print JSON in place of the table")
    add("--plot", type=Path, metavar="FILE.png", help="also draw a chart")
    return parser


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def _device(text: str) -> str:
    if text != "cpu" and not (text == "cuda" and torch.cuda.is_available()):
        raise argparse.ArgumentTypeError(f"{text!r} is not cpu, or cuda on a machine with a GPU")
    return text
