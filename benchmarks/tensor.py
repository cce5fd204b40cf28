"""Time `NestedTensor` beside torch.nested, DanLing and `pad_sequence`, and print one table.

Every timed call but the overheads gets a tensor that has never been used, so nobody profits from a cached index.
"""

from __future__ import annotations

import argparse
import os
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from hf_nested import NestedTensor, as_nested_tensor
from hf_nested.bench.measure import median_seconds

OURS, JAGGED, STRIDED, DANLING, PLAIN = "hf_nested", "torch jagged", "torch strided", "DanLing", "plain torch"
COLUMNS = (OURS, JAGGED, STRIDED, DANLING, PLAIN)


@dataclass(frozen=True)
class Size:
    members: int
    longest: int
    features: int
    repeats: int  # calls in one timed sample

    def __str__(self) -> str:
        return f"{self.members:,} × ≤{self.longest} × {self.features}"


SIZES = (
    Size(8, 32, 16, 20),
    Size(256, 128, 16, 3),
    Size(64, 512, 768, 1),
    Size(10_000, 16, 8, 1),
    Size(100_000, 16, 8, 1),
)
GPU_SIZES = (SIZES[0], Size(256, 2048, 1024, 1), SIZES[-1])
QUICK_SIZES = (Size(4, 6, 3, 2),)


@dataclass(frozen=True)
class Library:
    build: Callable[[list[Tensor]], Any]
    renew: Callable[[Any], Any]  # the same data, with nothing cached
    pad: Callable[[Any], Tensor]
    unpad: Callable[[Any, Tensor], Any]  # the part of a padded tensor that a nested one fills


def libraries() -> dict[str, Library]:
    def unpad_jagged(like: Any, padded: Tensor) -> Tensor:
        offsets = like.offsets()
        values = torch.ops.aten._padded_dense_to_jagged_forward(padded, [offsets], len(like._values))
        return torch.nested.nested_tensor_from_jagged(values, offsets)

    found = {
        OURS: Library(
            as_nested_tensor,
            lambda x: NestedTensor.from_values(x.values(), x.nested_layout.lengths),
            NestedTensor.to_padded_tensor,
            NestedTensor.nested_like,
        ),
        JAGGED: Library(
            partial(torch.nested.as_nested_tensor, layout=torch.jagged),
            Tensor.detach,
            lambda x: x.to_padded_tensor(0.0),
            unpad_jagged,
        ),
        STRIDED: Library(
            torch.nested.as_nested_tensor,
            lambda x: x,
            lambda x: x.to_padded_tensor(0.0),
            lambda like, padded: torch._nested_from_padded(padded, like._nested_tensor_size()),
        ),
    }
    try:
        from danling.tensors import NestedTensor as Theirs
    except ImportError:
        return found
    return found | {DANLING: Library(Theirs, lambda x: x.detach(), lambda x: x.tensor, Theirs.nested_like)}


@dataclass(frozen=True)
class Row:
    operation: str
    size: Size
    seconds: dict[str, float]
    verdict: str


class Batch:
    """One random batch, in the form of each library."""

    def __init__(self, size: Size, device: str, rounds: int) -> None:
        generator = torch.Generator().manual_seed(0)
        lengths = torch.randint(1, size.longest + 1, (size.members,), generator=generator)
        self.size, self.device, self.rounds, self.libraries = size, device, rounds, libraries()
        self.values = torch.randn(int(lengths.sum()), size.features, generator=generator).to(device)
        self.members = list(self.values.split(lengths.tolist()))
        self.nested = {name: library.build(self.members) for name, library in self.libraries.items()}

    def time(
        self, jobs: dict[str, Callable[[], Any]], repeats: int, expected: Tensor | None = None
    ) -> dict[str, float]:
        """Seconds for one call. A job that its library does not support is left out; one that differs is an error."""
        working = {}
        for name, job in jobs.items():
            try:
                result = job()
            except (RuntimeError, NotImplementedError):
                if name == OURS:
                    raise
                continue
            if expected is not None:
                result = result if type(result) is Tensor and not result.is_nested else result.values()
                torch.testing.assert_close(result.reshape(expected.shape), expected, atol=1e-3, rtol=1e-3)
            working[name] = [partial(_repeat, job, repeats)]
        return {name: total / repeats for name, total in median_seconds(working, self.rounds, self.device).items()}

    def on_unused(self, call: Callable[[Library, Any], Any]) -> dict[str, Callable[[], Any]]:
        def job(library: Library, nested: Any) -> Callable[[], Any]:
            unused = [library.renew(nested) for _ in range(self.rounds * self.size.repeats + 1)]
            return lambda: call(library, unused.pop())

        return {name: job(library, self.nested[name]) for name, library in self.libraries.items()}

    def overheads(self) -> Iterator[Row]:
        weight = torch.randn(self.size.features, self.size.features, device=self.device)
        bias = weight[0]
        operations: dict[str, Callable[[Any], Any]] = {
            "x + x": lambda x: x + x,
            "gelu": F.gelu,
            "linear": lambda x: F.linear(x, weight),
            "layer_norm": lambda x: F.layer_norm(x, bias.shape, bias, bias),
        }
        for suffix, grad in (("", False), (", recording gradients", True)):
            members = [member.detach().requires_grad_(grad) for member in self.members]
            operands = {name: library.build(members) for name, library in self.libraries.items()}
            operands[PLAIN] = torch.cat(members)
            for name, operation in operations.items():
                jobs: Any = {who: partial(operation, x) for who, x in operands.items()}
                seconds = self.time(jobs, 10 * self.size.repeats, operation(operands[PLAIN]))
                yield Row(name + suffix, self.size, seconds, f"+{(seconds[OURS] - seconds[PLAIN]) * 1e6:.1f} µs")

    def computations(self) -> Iterator[Row]:
        jobs: Any = {name: partial(library.build, self.members) for name, library in self.libraries.items()}
        yield self._ranked("construct", jobs, self.values, (JAGGED, DANLING))
        for name in ("sum", "mean", "amax", "softmax"):
            results = [getattr(member, name)(0) for member in self.members]
            expected = torch.cat(results) if name == "softmax" else torch.stack(results)
            jobs = self.on_unused(lambda _, x, name=name: getattr(x, name)(dim=1))  # type: ignore[misc]
            yield self._ranked(name, jobs, expected, (JAGGED, DANLING))

    def paddings(self) -> Iterator[Row]:
        padded = pad_sequence(self.members, batch_first=True)
        pads = self.on_unused(lambda library, x: library.pad(x))
        pads[PLAIN] = partial(pad_sequence, self.members, batch_first=True)
        unpads = self.on_unused(lambda library, x: library.unpad(x, padded))
        for name, jobs, expected in (("pad", pads, padded), ("unpad", unpads, self.values)):
            # Either reads every real element and writes its whole output. This copy moves as many bytes, in place.
            source = self.values.new_ones((self.values.numel() + expected.numel()) // 2)
            row = self._ranked(name, jobs, expected, COLUMNS[1:])
            copy = self.time({"copy": partial(source.clone().copy_, source)}, self.size.repeats)["copy"]
            yield Row(name, self.size, row.seconds, f"{row.verdict}, {copy / row.seconds[OURS]:.0%} of copy bandwidth")

    def _ranked(self, name: str, jobs: dict[str, Any], expected: Tensor, rivals: tuple[str, ...]) -> Row:
        seconds = self.time(jobs, self.size.repeats, expected)
        best = min((seconds[rival] for rival in rivals if rival in seconds), default=None)
        return Row(name, self.size, seconds, "" if best is None else f"{best / seconds[OURS]:.1f}×")


def _repeat(job: Callable[[], Any], repeats: int) -> None:
    for _ in range(repeats):
        job()


def table(rows: list[Row]) -> str:
    lines = [["Operation", "Members × length × features", *(f"{name}, µs" for name in COLUMNS), "Ours"], ["---"] * 8]
    for row in rows:
        times = [row.seconds[name] * 1e6 if name in row.seconds else None for name in COLUMNS]
        cells = ["–" if time is None else f"{time:,.{int(time < 100)}f}" for time in times]
        lines.append([row.operation, str(row.size), *cells, row.verdict])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tensor", description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--quick", action="store_true", help="one tiny batch, to see that everything runs")
    parser.add_argument("--members", type=int, nargs="*", help="only the batches of these many members")
    options = parser.parse_args(arguments)
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda needs a GPU")
    sizes = QUICK_SIZES if options.quick else SIZES if options.device == "cpu" else GPU_SIZES
    rows: list[Row] = []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch.nested calls itself a prototype
        for size in (size for size in sizes if not options.members or size.members in options.members):
            batch = Batch(size, options.device, 1 if options.quick else 3 if size.members > 50_000 else 9)
            rows += [*(batch.overheads() if size is sizes[0] else ()), *batch.computations(), *batch.paddings()]
    where = torch.cuda.get_device_name() if options.device == "cuda" else f"{os.cpu_count()} CPUs"
    print(f"torch {torch.__version__}, {where}, {torch.get_num_threads()} threads, fp32\n\n{table(rows)}")


if __name__ == "__main__":
    main()
