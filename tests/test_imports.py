"""Imports point one way, and importing the package needs little."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1] / "hf_nested"
# Each part may import those before it.
ORDER = ("kernels", "tensor", "attention", "data", "compat", "stock", "generation", "patch", "__init__", "bench", "cli")
WITHOUT_TRANSFORMERS = ("kernels", "tensor", "attention")


def imported(path):
    package = ("hf_nested", *path.relative_to(ROOT).parts[:-1])
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) + 1 - node.level] if node.level else ()
            yield from ([*base, *(node.module.split(".") if node.module else ()), alias.name] for alias in node.names)


@pytest.mark.parametrize(
    "part", sorted(x.stem for x in ROOT.iterdir() if x.suffix == ".py" or (x / "__init__.py").exists())
)
def test_imports_point_one_way(part):
    for path in [ROOT / f"{part}.py"] if (ROOT / f"{part}.py").exists() else (ROOT / part).rglob("*.py"):
        for names in imported(path):
            assert names[0] != "transformers" or part not in WITHOUT_TRANSFORMERS, path
            if names[0] == "hf_nested":
                target = names[1] if names[1] in ORDER else "__init__"
                assert ORDER.index(target) <= ORDER.index(part), f"{path} imports {'.'.join(names)}"


def test_the_package_imports_without_its_extras():
    extras = ("datasets", "triton", "numba", "flash_attn", "peft", "trl", "matplotlib")
    program = f"import sys; sys.modules.update(dict.fromkeys({extras})); import hf_nested, hf_nested.cli.main"
    subprocess.run([sys.executable, "-c", program], check=True, cwd=ROOT.parent)
