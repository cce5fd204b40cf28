"""The texts to measure on: a file, a data set, or the standard library's docstrings."""

from __future__ import annotations

import csv
import glob
import importlib
import inspect
import itertools
import random
from collections.abc import Iterable
from pathlib import Path
from typing import Any

_MODULES = ("argparse", "collections", "difflib", "functools", "inspect", "json", "pathlib", "random", "statistics")
_BUILDERS = {
    ".jsonl": "json",
    ".ndjson": "json",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "csv",
    ".parquet": "parquet",
    ".txt": "text",
}
# Without --column, the first of these that the data has.
_USUAL = ("text", "prompt", "instruction", "context", "document", "article", "content", "question", "sentence")
_ENCODING = "utf-8-sig"
_HEADER_LINES = 20


def docstrings() -> list[str]:
    """Real text of very uneven length, which every machine has."""
    members = (member for name in _MODULES for member in vars(importlib.import_module(name)).values())
    texts = sorted({inspect.getdoc(member) or "" for member in members if callable(member)} - {""})
    random.Random(0).shuffle(texts)
    return texts


def read_texts(source: str, columns: list[str], most: int) -> dict[int, list[str]]:
    """The `columns` of the first `most` rows that have text, by their number, which counts from one."""
    texts: dict[int, list[str]] = {}
    names: list[str] = []
    for number, row in enumerate(read_rows(source, columns), 1):
        names = names or chosen_columns(source, row, columns)
        values = ["" if row.get(name) is None else row[name] for name in names]
        for name, value in zip(names, values):
            if not isinstance(value, str):
                raise ValueError(f"{name!r} in row {number} of {source} is {type(value).__name__}, not text")
        if values[0].strip():
            texts[number] = [value.replace("\r\n", "\n") for value in values]
        if len(texts) == most:
            break
    if not texts:
        raise ValueError(f"{source} has no text")
    return texts


def read_rows(source: str, columns: list[str]) -> Iterable[dict[str, Any]]:
    from datasets import Features, Value, load_dataset

    path = Path(source).expanduser()
    builder = _BUILDERS.get(path.suffix.lower())
    if builder is None and not path.is_file():
        splits = load_dataset(source, streaming=True)
        yield from splits["train" if "train" in splits else next(iter(splits))]
        return
    if builder is None:
        raise ValueError(f"{source} is not a {', '.join(_BUILDERS)} file")
    if not path.is_file():
        raise ValueError(f"there is no file {source}")
    if not path.stat().st_size:
        return
    options: dict[str, Any] = {} if builder == "parquet" else {"encoding": _ENCODING}
    if builder == "csv":
        line, separator, names = _header(path, columns or list(_USUAL))
        # Every cell stays text, "NA" and "007" too. The header is read as a row, so that a longer row is an error.
        options |= {"sep": separator, "skiprows": line, "header": None, "names": names, "na_filter": False}
        options["skipinitialspace"] = True
        options["features"] = Features(dict.fromkeys(names, Value("string")))
    try:
        rows = load_dataset(builder, data_files=glob.escape(str(path.resolve())), streaming=True, **options)["train"]
        yield from itertools.islice(rows, int(builder == "csv"), None)
    except UnicodeError:
        raise
    except ValueError as error:
        raise ValueError(f"cannot read {source}: {error}") from error


def _header(path: Path, wanted: list[str]) -> tuple[int, str, list[str]]:
    """Its line, its separator and its names. Spreadsheets put titles above it, and may separate with semicolons."""
    with path.open(encoding=_ENCODING, newline="") as file:
        lines = list(itertools.islice(file, _HEADER_LINES))
    for (number, line), separator in itertools.product(
        enumerate(lines), "\t,;|" if path.suffix.lower() == ".tsv" else ",;\t|"
    ):
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
        if set(map(_plain, cells)) & set(map(_plain, wanted)):
            return (
                number,
                separator,
                [cell if cell and cells.count(cell) == 1 else f"{cell} {i}" for i, cell in enumerate(cells, 1)],
            )
    first = next((line.strip() for line in lines if line.strip()), "")
    raise ValueError(
        f"{path} has no column {' or '.join(wanted)}: it starts with {first!r:.80}. Name one with --column"
    )


def chosen_columns(source: str, row: dict[str, Any], columns: list[str]) -> list[str]:
    names = {_plain(name): name for name in row}
    texts = [name for name, value in row.items() if isinstance(value, str)]
    wanted = columns or [name for name in _USUAL if name in names][:1] or (texts if len(texts) == 1 else ["text"])
    for name in wanted:
        if _plain(name) not in names:
            raise ValueError(f"{source} has no column {name!r}, only {', '.join(row)}. Name one with --column")
    return [name if name in row else names[_plain(name)] for name in wanted]


def _plain(name: str) -> str:
    return name.strip().casefold()
