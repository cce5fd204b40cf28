"""The probe's comparisons of a patched model with the stock one, on a few tiny sequences."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from functools import cached_property, wraps
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from transformers import Cache

from ...compat import CACHE
from ...tensor import NestedTensor
from ..batches.inputs import IGNORE, STATE_OUTPUTS, Inputs
from ..modules.linears import is_linear
from ..route import calling, route
from .examples import Examples, Inconclusive

# The tolerance, at least, of a trial that only confirms a miniature's verdict. Trained weights magnify rounding: on
# random sources, Flan-T5's decoder by a thousand times.
CONFIRMING = 3e-3

F = TypeVar("F", bound=Callable[..., Any])


class Differs(Exception):
    """The patched model is not exact."""


def tolerance_for(device: torch.device, is_half: bool) -> float:
    """The relative error that rounding explains. Accelerators may multiply fp32 matrices in less precision."""
    is_exact = device.type == "cpu" and torch.get_float32_matmul_precision() == "highest"
    return 6e-2 if is_half else 3e-4 if is_exact else 1e-2


def summary(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition('. ')[0].partition(chr(10))[0][:160]}"


def _failing_as(kind: type[Exception]) -> Callable[[F], F]:
    """Models may raise anything, and their outputs may have any form."""

    def decorate(method: F) -> F:
        @wraps(method)
        def guarded(*args: Any, **kwargs: Any) -> Any:
            try:
                return method(*args, **kwargs)
            except (Differs, Inconclusive):
                raise
            except Exception as error:
                raise kind(f"{'the stock model' if kind is Inconclusive else 'it'} raises {summary(error)}") from error

        return cast(F, guarded)

    return decorate


class Trial(Examples):
    """What `stock` makes of the examples. A thorough trial also looks at every layer's output."""

    @_failing_as(Inconclusive)
    def __init__(self, stock: Any, thorough: bool) -> None:
        super().__init__(stock)
        self.thorough, self.is_half = thorough, any(x.dtype.itemsize < 4 for x in stock.parameters())
        self.tolerance = max(tolerance_for(self.device, self.is_half), 0 if thorough else CONFIRMING)

    # The stock results.

    @_failing_as(Inconclusive)
    def run_stock(self, **inputs: Any) -> Any:
        outputs = self.stock(**inputs)
        if not (fields := _fields(outputs)) or not all(x.isfinite().all() for x in fields.values()):
            raise Inconclusive("the stock model's result is not finite")
        return outputs

    @cached_property
    def _everything(self) -> Inputs:
        is_stack = self.thorough and "labels" not in self.names and hasattr(self.stock, "main_input_name")
        return {"output_hidden_states": True} if is_stack and self.has_plain_hidden_states else {}

    @cached_property
    def has_plain_hidden_states(self) -> bool:
        """Whether those of every layer are batch x length."""
        with contextlib.suppress(Inconclusive):
            fields = _fields(self.run_stock(**self.padded_batch(self.rows[2:3]), output_hidden_states=True))
            return len({x.shape[:2] for name, x in fields.items() if "hidden" in name}) <= 1
        return False

    @cached_property
    def alone(self) -> list[dict[str, Tensor]]:
        rows = self.rows[1 : None if self.thorough else 3]
        return [_fields(self.run_stock(**self.padded_batch([row]) | self._everything)) for row in rows]

    @_failing_as(Inconclusive)
    def is_causal(self) -> bool:
        if self.crosses or "input_ids" not in self.rows[0]:
            return self.crosses
        whole, start = (next(iter(fields.values()))[0] for fields in (self.alone[0], self.alone[-1]))
        return len(start) < len(whole) and self._error(whole[: len(start)], start) <= self.tolerance

    def returns_state(self) -> bool:
        options = {"use_cache": True} if self.options else {}
        with contextlib.suppress(Inconclusive):
            outputs = self.run_stock(**self.padded_batch(self.rows[-1:]) | options)
            return isinstance(outputs, dict) and any(name in outputs for name in STATE_OUTPUTS)
        return False

    @_failing_as(Inconclusive)
    def linears_see_the_batch(self) -> bool:
        """Whether the input of a linear layer is batch x length whenever it might seem to be."""
        batch, shapes = self.padded_batch(self.rows[1:]), set()
        widths = {tuple(x.shape[:2]) for x in batch.values() if isinstance(x, Tensor)}
        linears = filter(is_linear, self.stock.modules())
        hooks = [each.register_forward_pre_hook(lambda _, args: shapes.add(args[0].shape[:-1])) for each in linears]
        try:
            self.run_stock(**batch)
        finally:
            for hook in hooks:
                hook.remove()
        widths.add((len(self.rows) - 1, 1))
        grids = [grid for shape in shapes if len(shape) > 1 for grid in (shape[:2], (shape[1], shape[0]))]
        return all(grid in widths for grid in grids if grid[0] == len(self.rows) - 1)

    # Comparisons. They return the error, and raise if it is too large.

    @_failing_as(Differs)
    def nested(self, patched: Any) -> float:
        """A nested batch against each sequence alone."""
        expected, batch = self.alone, self.nested_batch(self.rows[: len(self.alone) + 1])
        hook = self._poison(patched, batch)
        try:
            actual = _fields(patched(**batch | self._everything))
        finally:
            hook()
        errors = []
        for name in expected[0]:
            if name not in actual or len(actual[name]) != len(expected) + 1:
                raise Differs(f"its {name} does not have an entry for each sequence")
            ours, theirs = list(actual[name])[1:], [fields[name][0] for fields in expected]
            if not all(x.isfinite().all() for x in ours):
                raise Differs("one sequence leaks into another")
            if [x.shape for x in ours] != [x.shape for x in theirs]:
                raise Differs(f"its {name} has another shape")
            errors.append(self._checked(name, torch.cat(list(map(_rows, ours))), torch.cat(list(map(_rows, theirs)))))
        return max(errors)

    def _poison(self, patched: Any, batch: Inputs) -> Callable[[], None]:
        """Fill the first sequence with NaN. Returns how to undo it."""
        tokens = next(iter(batch.values()))
        if isinstance(tokens, NestedTensor) and tokens.is_floating_point():
            tokens.values()[: tokens.nested_layout.length_list()[0]] = torch.nan
        elif isinstance(self.embedding, nn.Module):

            def poisoned(module: nn.Module, args: Any, output: Tensor) -> Tensor:
                if not (args and isinstance(output, Tensor)):
                    return output
                return output.masked_fill((args[0] == self.poison).unsqueeze(-1), torch.nan)

            return patched.get_input_embeddings().register_forward_hook(poisoned).remove
        return lambda: None

    @_failing_as(Differs)
    def loss(self, patched: Any) -> None:
        """A nested batch's loss, against the mean of its terms. An encoder-decoder makes its own targets."""
        rows = [{name: x for name, x in row.items() if name != "decoder_input_ids"} for row in self.labelled()]
        with contextlib.suppress(Inconclusive):
            if "labels" in rows[0]:
                terms = torch.stack([row["labels"].ne(IGNORE).sum() for row in rows])
                losses = torch.stack([self.run_stock(**self.padded_batch([row]))["loss"] for row in rows])
                expected = (losses * terms).sum() / terms.sum()
                self._checked("loss", patched(**self.nested_batch(rows))["loss"].view(1, 1), expected.view(1, 1))

    @_failing_as(Differs)
    def padded(self, patched: Any, side: str, cached: bool, way: Any = None) -> None:
        """A padded batch against stock's results at the real positions, and the step that follows on its cache."""
        batch = self.padded_batch(self.labelled() if self.thorough else self.rows[1:], side) | self._everything
        if cached and self.options:
            batch["use_cache"] = True
        expected = self.run_stock(**{name: x.clone() if isinstance(x, Tensor) else x for name, x in batch.items()})
        outputs = calling(route, way, patched, **batch)
        masks = [batch[name].bool() for name in ("decoder_attention_mask", "attention_mask") if name in batch]
        masks += [mask.flatten(0, -2) for mask in masks]
        actual = _fields(outputs, scalars=True)
        for name, theirs in _fields(expected, scalars=True).items():
            if type(ours := actual.get(name)) is not Tensor or ours.shape != theirs.shape:
                raise Differs(f"its {name} has another shape")
            real = next((mask for mask in masks if theirs.shape[: mask.dim()] == mask.shape), ...)
            self._checked(name, _rows(ours[real]), _rows(theirs[real]))
        if cached:
            theirs = self._next_step(self.run_stock, batch, expected)
            self._checked("cache", self._next_step(patched, batch, outputs), theirs)

    def _next_step(self, run: Callable[..., Any], batch: Inputs, outputs: Any) -> Tensor:
        name = next(name for name in STATE_OUTPUTS if name in outputs)
        if not isinstance(outputs[name], Cache) or "input_ids" not in batch or "attention_mask" not in batch:
            raise Inconclusive(f"its {name} is no cache")
        step = {"input_ids": torch.full_like(batch["input_ids"][:, :1], self.poison)}
        step["attention_mask"] = nn.functional.pad(batch["attention_mask"], (0, 1), value=1)
        return _rows(run(**batch | step | {name if name in self.names else CACHE: outputs[name]})[0])

    def _checked(self, name: str, ours: Tensor, theirs: Tensor) -> float:
        error = self._error(ours, theirs)
        if not error <= self.tolerance and not (self.is_half and error <= 3 * self._noise):
            raise Differs(f"its {name} differs from stock's by {error:.0e}")
        return error

    def _error(self, ours: Tensor, theirs: Tensor) -> float:
        """Relative, of the worst token. In half precision of the median one, because a router may flip for a few."""
        errors = (ours.float() - theirs.float()).norm(dim=-1) / theirs.float().norm(dim=-1).mean().clamp(min=1e-20)
        return float(errors.quantile(0.5) if self.is_half else errors.max())

    @cached_property
    def _noise(self) -> float:
        """How much stock's rounding alone changes a sequence, when it runs in a batch of copies."""
        outputs = _fields(self.run_stock(**self.padded_batch(self.rows[1:2] * 5)))
        return max(self._error(_rows(x[-1]), _rows(self.alone[0][name][0])) for name, x in outputs.items())


def _rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1, tensor.shape[-1] if tensor.dim() > 1 else 1)


def _fields(outputs: Any, scalars: bool = False) -> dict[str, Tensor]:
    """The activations in a model's output."""
    if not isinstance(outputs, dict):
        outputs = dict(enumerate(outputs)) if isinstance(outputs, tuple | list) else {"output": outputs}
    fields = {str(name): x for name, x in outputs.items() if name not in STATE_OUTPUTS and "router" not in str(name)}
    fields |= {f"hidden state {index}": x for index, x in enumerate(fields.pop("hidden_states", None) or ())}
    return {
        name: x
        for name, x in fields.items()
        if isinstance(x, Tensor) and x.is_floating_point() and (scalars or x.dim())
    }
