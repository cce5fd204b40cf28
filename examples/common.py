"""What the examples share: their settings, and their data."""

from __future__ import annotations

import argparse
import json
from pathlib import Path
from typing import Any

import yaml
from datasets import Dataset
from datasets.exceptions import DatasetsError

from hf_nested.cli.texts import chosen_columns, read_rows


def read_settings(arguments: list[str] | None = None) -> Any:
    """A YAML file, each of whose keys is also an option: `--data reviews.csv --training '{max_steps: 50}'`."""
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("file", type=Path, help="a YAML file, such as those in configs/examples")
    defaults = yaml.safe_load(parser.parse_known_args(arguments)[0].file.read_text(encoding="utf-8-sig"))
    parser = argparse.ArgumentParser(parents=[parser])
    for name, value in defaults.items():
        kind: Any = yaml.safe_load if isinstance(value, dict) else str if isinstance(value, list) else type(value)
        parser.add_argument(f"--{name}", type=kind, default=value, nargs=len(value) if type(value) is list else None)
    settings = parser.parse_args(arguments)
    vars(settings).update({name: x | getattr(settings, name) for name, x in defaults.items() if isinstance(x, dict)})
    return settings


def read_data(settings: Any, **kinds: type) -> Dataset:
    """The first `rows` rows of `data`, which is a file or a Hub data set. Its `columns` get the names of `kinds`."""
    rows: list[dict[str, Any]] = []
    try:
        for number, row in enumerate(read_rows(settings.data, settings.columns), 1):
            if all(map(_is_blank, row.values())):
                continue
            cells = zip(kinds.items(), chosen_columns(settings.data, row, settings.columns))
            rows.append({name: _as(kind, row[key], f"{key!r} in row {number}") for (name, kind), key in cells})
            if len(rows) == settings.rows:
                break
    except (ValueError, OSError, DatasetsError) as error:
        raise SystemExit(f"cannot read {settings.data}: {error}") from error
    if not rows:
        raise SystemExit(f"{settings.data} has no rows")
    return Dataset.from_list(rows)


def write_lines(path: str, rows: list[dict[str, Any]]) -> None:
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), encoding="utf-8")


def _is_blank(value: Any) -> bool:
    return value is None or value == [] or (isinstance(value, str) and not value.strip())


def _as(kind: type, value: Any, place: str) -> Any:
    """Text, or a list of texts. Numbers, such as labels, become text too."""
    if _is_blank(value):
        raise ValueError(f"{place} is empty")
    if isinstance(value, dict) or isinstance(value, list) != (kind is list):
        raise ValueError(f"{place} must be {'a JSON list' if kind is list else 'text'}, not {value!r:.60}")
    if kind is list:
        return [_as(str, item, f"an item of {place}") for item in value]
    return str(value).replace("\r\n", "\n").strip()
