"""The probe's comparisons of a patched model with the stock one, on a few tiny sequences."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable
from functools import cached_property, wraps
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from transformers import Cache

from ...compat import CACHE
from ...tensor import NestedTensor, as_nested_tensor
from ..batches.inputs import IGNORE, STATE_OUTPUTS, Inputs, mask_dtype
from ..batches.padded import has_token_labels, shifts_labels, task_of
from ..modules.linears import is_linear
from ..override import parameter_names
from ..route import calling, route
from ..structure import has_cross_attention, is_audio

# The first sequence is filled with NaN, which any leak spreads whatever the precision and the weights. It comes first
# because some kernels read past a sequence's end, and multiply what they find by zero. The last starts the second.
LENGTHS, OTHER_LENGTHS = (5, 12, 9, 3), (6, 2, 7, 10)
_LABELLED = (
    "ForCausalLM",
    "LMHeadModel",
    "ForMaskedLM",
    "ForConditionalGeneration",
    "MTModel",
    "ForTokenClassification",
)

F = TypeVar("F", bound=Callable[..., Any])


class Inconclusive(Exception):
    """The stock model does not run on the probe's input."""


class Differs(Exception):
    """The patched model is not exact."""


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


class Trial:
    """Examples for `stock`, and what it makes of them. A thorough trial also looks at every layer's output."""

    @_failing_as(Inconclusive)
    def __init__(self, stock: Any, thorough: bool) -> None:
        self.stock, self.config, self.thorough = stock, stock.config.get_text_config(), thorough
        self.names, self.generator = parameter_names(type(stock)), torch.Generator().manual_seed(0)
        if any(x.kind is x.VAR_KEYWORD for x in inspect.signature(type(stock).forward).parameters.values()):
            self.names += ("attention_mask",)  # a model that ignores it can still be given one
        weights = [x for x in stock.parameters() if x.is_floating_point()]
        self.device, self.dtype = weights[0].device, weights[0].dtype
        self.is_half = any(x.dtype.itemsize < 4 for x in stock.parameters())
        # Accelerators may multiply fp32 matrices in less precision.
        is_exact = self.device.type == "cpu" and torch.get_float32_matmul_precision() == "highest"
        self.tolerance = 6e-2 if self.is_half else 3e-4 if is_exact else 1e-2
        self.options = {"use_cache": False} if "use_cache" in self.names else {}
        self.crosses = has_cross_attention(stock)
        self.rows = self._examples()

    # Examples.

    @cached_property
    def embedding(self) -> nn.Module | None:
        with contextlib.suppress(AttributeError, NotImplementedError):
            return self.stock.get_input_embeddings()
        return None

    def _examples(self) -> list[Inputs]:
        stock, config = self.stock, self.config
        longest = (getattr(config, "max_position_embeddings", None) or -1) - 2
        lengths, others = ([min(n, longest) if longest > 0 else n for n in each] for each in (LENGTHS, OTHER_LENGTHS))
        size = getattr(config, "hidden_size", 0)
        if is_audio(stock):
            samples = stock.config.inputs_to_logits_ratio
            return [{"input_values": self._floats((n + 1) * samples + samples // 2)} for n in lengths]
        if "input_ids" not in self.names and not getattr(stock.config, "is_encoder_decoder", False):
            name = "inputs_embeds" if "inputs_embeds" in self.names else "hidden_states"
            return [{name: self._floats(n, size)} for n in lengths]

        columns = {"input_ids": self._tokens(lengths)}
        if "decoder_input_ids" in self.names:
            if "input_ids" not in self.names:  # its encoder takes audio or images, and stays as it is
                columns = {"encoder_outputs": [self._floats(others[0], size) for _ in lengths]}
            if stock.can_generate() or "labels" not in self.names:
                columns["decoder_input_ids"] = self._tokens(others)
        elif self.crosses:
            size = getattr(config, "cross_attention_hidden_size", None) or size
            same = "encoder_attention_mask" not in self.names
            columns["encoder_hidden_states"] = [self._floats(others[0] if same else n, size) for n in others]
        if "SequenceClassification" in task_of(stock) and "decoder_input_ids" in self.names:
            for ids in columns["input_ids"]:  # pooled there
                ids[-1] = config.eos_token_id
        if "MultipleChoice" in task_of(stock):
            columns["input_ids"] = [torch.stack([ids, ids.flip(0)]) for ids in columns["input_ids"]]
        if "mc_token_ids" in self.names:
            columns["mc_token_ids"] = [torch.tensor(n - 1, device=self.device) for n in lengths]
        return [dict(zip(columns, row)) for row in zip(*columns.values())]

    def _tokens(self, lengths: list[int]) -> list[Tensor]:
        """Ordinary tokens. The first sequence repeats one that no other has."""
        vocabulary = getattr(self.embedding, "num_embeddings", None) or getattr(self.config, "vocab_size", 60)
        settings = vars(self.stock.config) | vars(self.config)
        special = [x for name, x in settings.items() if name.endswith(("token_id", "_index")) and isinstance(x, int)]
        ordinary = [token for token in range(4, min(vocabulary, 60)) if token not in special]
        if len(ordinary) < 2:
            raise Inconclusive("it has no vocabulary")
        self.poison, pool = ordinary[0], torch.tensor(ordinary[1:], device="cpu")
        draws = [pool[torch.randint(len(pool), (n,), generator=self.generator, device="cpu")] for n in lengths]
        draws[0][:], shared = self.poison, min(lengths[1], lengths[-1])
        draws[-1][:shared] = draws[1][:shared]
        return [ids.to(self.device) for ids in draws]

    def _floats(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator, device="cpu").to(self.device, self.dtype)

    def _nested(self, rows: list[Inputs]) -> Inputs:
        def column(name: str) -> Any:
            members = [row[name] for row in rows]
            if name == "encoder_outputs":
                return (torch.stack(members),)
            if members[0].dim() == 0:
                return torch.stack(members)
            return as_nested_tensor(
                [list(x) for x in members] if name == "input_ids" and members[0].dim() > 1 else members
            )

        return {name: column(name) for name in rows[0]} | self.options

    def _padded(self, rows: list[Inputs], side: Any = "right") -> Inputs:
        batch, pad = {}, max(getattr(self.config, "pad_token_id", None) or 0, 0)
        for name, value in self._nested(rows).items():
            batch[name] = value
            if isinstance(value, NestedTensor):
                own: Any = (
                    "right" if name.startswith(("decoder", "labels")) and "decoder_input_ids" in rows[0] else side
                )
                fill = IGNORE if name == "labels" else pad if name.endswith("input_ids") else 0
                batch[name] = value.to_padded_tensor(fill, side=own)
                prefix = name.partition("_")[0] + "_" if name.startswith(("encoder", "decoder")) else ""
                if name != "labels" and f"{prefix}attention_mask" in self.names:
                    layout = value.nested_layout
                    batch[f"{prefix}attention_mask"] = (
                        layout.padded_to(layout.extent, own).mask(self.device).to(mask_dtype(batch))
                    )
        if "mc_token_ids" in batch and side == "left":
            batch["mc_token_ids"] = torch.full_like(batch["mc_token_ids"], batch["input_ids"].shape[-1] - 1)
        return batch

    def _labelled(self) -> list[Inputs]:
        """With labels for each token, where the model is known to take such."""
        if not (self.thorough and "labels" in self.names and task_of(self.stock).endswith(_LABELLED)):
            return self.rows[1:]
        name = "decoder_input_ids" if "decoder_input_ids" in self.rows[0] else "input_ids"
        classes = self.stock.config.num_labels if "Token" in task_of(self.stock) else 60
        rows = [row | {"labels": row[name].flip(0) % classes} for row in self.rows[1:]]
        for row in rows if shifts_labels(self.stock) and has_token_labels(self.stock) else ():
            row["labels"][0] = IGNORE
        return rows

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
            fields = _fields(self.run_stock(**self._padded(self.rows[2:3]), output_hidden_states=True))
            return len({x.shape[:2] for name, x in fields.items() if "hidden" in name}) <= 1
        return False

    @cached_property
    def alone(self) -> list[dict[str, Tensor]]:
        rows = self.rows[1 : None if self.thorough else 3]
        return [_fields(self.run_stock(**self._padded([row]) | self._everything)) for row in rows]

    @_failing_as(Inconclusive)
    def is_causal(self) -> bool:
        if self.crosses or "input_ids" not in self.rows[0]:
            return self.crosses
        whole, start = (next(iter(fields.values()))[0] for fields in (self.alone[0], self.alone[-1]))
        return len(start) < len(whole) and self._error(whole[: len(start)], start) <= self.tolerance

    def returns_state(self) -> bool:
        options = {"use_cache": True} if self.options else {}
        with contextlib.suppress(Inconclusive):
            outputs = self.run_stock(**self._padded(self.rows[-1:]) | options)
            return isinstance(outputs, dict) and any(name in outputs for name in STATE_OUTPUTS)
        return False

    @_failing_as(Inconclusive)
    def linears_see_the_batch(self) -> bool:
        """Whether the input of a linear layer is batch x length whenever it might seem to be."""
        batch, shapes = self._padded(self.rows[1:]), set()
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
        expected, batch = self.alone, self._nested(self.rows[: len(self.alone) + 1])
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
        rows = [{name: x for name, x in row.items() if name != "decoder_input_ids"} for row in self._labelled()]
        with contextlib.suppress(Inconclusive):
            if "labels" in rows[0]:
                terms = torch.stack([row["labels"].ne(IGNORE).sum() for row in rows])
                losses = torch.stack([self.run_stock(**self._padded([row]))["loss"] for row in rows])
                expected = (losses * terms).sum() / terms.sum()
                self._checked("loss", patched(**self._nested(rows))["loss"].view(1, 1), expected.view(1, 1))

    @_failing_as(Differs)
    def padded(self, patched: Any, side: str, cached: bool, way: Any = None) -> None:
        """A padded batch against stock's results at the real positions, and the step that follows on its cache."""
        batch = self._padded(self._labelled(), side) | self._everything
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
        outputs = _fields(self.run_stock(**self._padded(self.rows[1:2] * 5)))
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
