"""A patched model against the stock one. Each check returns its largest error, relative to the largest value."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from ..data import NestedCollator
from ..tensor import NestedTensor

# On both sides of a miniature's windows and chunks (4) and of its thresholds (8).
LENGTHS = (9, 1, 4, 19, 3, 5, 8)
TARGET_LENGTHS = (2, 7, 5, 4, 11, 1, 9)
TOLERANCE = 2e-4

Rows = list[dict[str, Any]]


class StockFails(Exception):
    """The stock model cannot do this either."""


def stock_run(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    try:
        return function(*args, **kwargs)
    except Exception as error:
        raise StockFails(f"{type(error).__name__}: {error}") from error


def examples(model: Any, lengths: tuple[int, ...] = LENGTHS) -> Rows:
    """Random tokens, none of them special, with the labels that the model's head takes."""
    name, rows = type(model).__name__, []
    draw = partial(torch.randint, 8, 60, generator=torch.Generator().manual_seed(0))
    for length, target in zip(lengths, TARGET_LENGTHS):
        row = {"input_ids": draw((length,))}
        if model.config.is_encoder_decoder and model.can_generate():
            row |= {"labels": draw((target,)), "decoder_input_ids": draw((target,))}
        elif "TokenClassification" in name:
            row["labels"] = draw((length,)) % 2
        elif "SequenceClassification" in name:
            row["labels"] = draw(()) % 2
            if model.config.is_encoder_decoder:  # pooled there
                row["input_ids"][-1] = model.config.eos_token_id
        elif "QuestionAnswering" in name:
            row |= {"start_positions": torch.tensor(length // 2), "end_positions": torch.tensor(length - 1)}
        elif model.can_generate() or "LM" in name:
            row["labels"] = draw((length,)).index_fill(0, torch.tensor(0), -100)
        rows.append(row)
    return rows


def padded(model: Any, rows: Rows, side: Any = "right") -> dict[str, Any]:
    batch = dict(NestedCollator()(rows))
    batch["attention_mask"] = torch.ones_like(batch["input_ids"])
    if "decoder_input_ids" in batch:
        batch["decoder_attention_mask"] = torch.ones_like(batch["decoder_input_ids"])
    pad = getattr(model.config.get_text_config(), "pad_token_id", None) or 0
    fills = {"input_ids": pad, "decoder_input_ids": pad, "labels": -100}
    sides = dict.fromkeys(("decoder_input_ids", "decoder_attention_mask", "labels") * ("decoder_input_ids" in batch))
    return {
        name: x.to_padded_tensor(fills.get(name, 0), side="right" if name in sides else side)
        if isinstance(x, NestedTensor)
        else x
        for name, x in batch.items()
    }


def error(actual: Tensor, expected: Tensor) -> float:
    if actual.shape != expected.shape:
        return torch.inf
    scale = expected.detach().abs().max().clamp(min=1e-6)
    return float(((actual - expected).detach().abs().max() / scale).nan_to_num(torch.inf))


def _result(outputs: Any) -> Tensor:
    return next(outputs[name] for name in ("logits", "start_logits", "last_hidden_state") if name in outputs)


def _gradient(model: Any, objective: Tensor) -> Tensor:
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    grads = torch.autograd.grad(objective, parameters, allow_unused=True, materialize_grads=True)
    return torch.cat([grad.flatten() for grad in grads])


def _compare(stock: Any, patched: Any, ours: list[Tensor], theirs: list[Tensor]) -> float:
    """Values, and the gradient of a function of them."""
    errors = [error(actual, expected) for actual, expected in zip(ours, theirs, strict=True)]
    objectives = [sum(x.mean() if x.dim() == 0 else x.tanh().mean() for x in each) for each in (ours, theirs)]
    try:
        expected = _gradient(stock, objectives[1])  # type: ignore[arg-type]
    except (AssertionError, RuntimeError):  # stock has no backward pass in eval mode
        return max(errors)
    return max(*errors, error(_gradient(patched, objectives[0]), expected))  # type: ignore[arg-type]


def _terms(row: dict[str, Any]) -> int:
    return int((row["labels"] != -100).sum()) if "labels" in row else 1


def nested_batch(stock: Any, patched: Any, rows: Rows) -> float:
    """Against each sequence alone. The loss is the mean of its terms, and so weighs each sequence by their number."""
    alone = [stock_run(stock, **padded(stock, [row])) for row in rows]
    outputs = patched(**NestedCollator()(rows))
    result = _result(outputs)
    ours = [result.values() if isinstance(result, NestedTensor) else result.flatten(0, 1)]
    theirs = [torch.cat([_result(output)[0] for output in alone])]
    if "loss" in outputs:
        terms = [(output.loss, _terms(row)) for output, row in zip(alone, rows)]
        ours.append(outputs.loss)
        theirs.append(torch.stack([loss * count for loss, count in terms if count]).sum() / sum(map(_terms, rows)))
    return _compare(stock, patched, ours, theirs)


def padded_batch(stock: Any, patched: Any, rows: Rows, side: str, **options: Any) -> float:
    """Against stock on the same batch, at the real positions, and with a mixture's auxiliary loss."""
    batch = padded(stock, rows, side) | options
    if hasattr(stock.config, "output_router_logits"):
        batch["output_router_logits"] = True
    real = batch.get("decoder_attention_mask", batch["attention_mask"]).bool()

    def observed(outputs: Any) -> list[Tensor]:
        result = _result(outputs)
        losses = [x for name, x in outputs.items() if name.endswith("loss") and isinstance(x, Tensor)]
        return [result[real] if result.shape[:2] == real.shape else result, *losses]

    expected = stock_run(stock, **batch)
    if not all(x.isfinite().all() for x in (_result(expected), *observed(expected))):
        raise StockFails("its result is not finite")
    outputs = patched(**batch)
    if _result(outputs).shape != _result(expected).shape or not _result(outputs).isfinite().all():
        return torch.inf
    return _compare(stock, patched, observed(outputs), observed(expected))


def generation(stock: Any, patched: Any, rows: Rows) -> float:
    """The logits of every greedy step, while the shorter sequences grow past the window."""
    if not stock.can_generate() or "Masked" in type(stock).__name__:
        raise StockFails("it does not generate")
    batch = padded(stock, rows, "right" if stock.config.is_encoder_decoder else "left")
    settings = {name: batch[name] for name in ("input_ids", "attention_mask")}
    settings |= {"max_new_tokens": 6, "do_sample": False, "num_beams": 1}
    settings |= {"return_dict_in_generate": True, "output_logits": True}
    if stock.config.is_encoder_decoder:
        settings["decoder_start_token_id"] = 2
    expected = stock_run(stock.generate, **settings)
    outputs = patched.generate(**settings)
    if not torch.equal(outputs.sequences, expected.sequences):
        return torch.inf
    new, ends = expected.sequences[:, -len(expected.logits) :], stock.generation_config.eos_token_id
    has_ended = torch.isin(new, new.new_tensor([] if ends is None else ends)).long()
    is_running = has_ended.cumsum(1) - has_ended == 0
    return error(torch.stack(outputs.logits, 1)[is_running], torch.stack(expected.logits, 1)[is_running])


def _first_tokens(rows: Rows) -> Rows:
    """A length of one is easily taken for a dimension that broadcasts. An encoder-decoder keeps its sources."""
    name = "decoder_input_ids" if "decoder_input_ids" in rows[0] else "input_ids"
    return [{"input_ids": row["input_ids"], name: row[name][:1]} for row in rows[:3]]


CHECKS: dict[str, Callable[[Any, Any, Rows], float]] = {
    "nested": nested_batch,
    "single tokens": lambda stock, patched, rows: nested_batch(stock, patched, _first_tokens(rows)),
    "right": partial(padded_batch, side="right"),
    "left": partial(padded_batch, side="left"),
    "generate": generation,
}


class _Products(TorchDispatchMode):
    """Counts the multiply-adds of products with a weight."""

    count = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm):
            self.count += args[-2].numel() * args[-1].shape[1]
        return func(*args, **kwargs or {})


def work(stock: Any, patched: Any, rows: Rows) -> float:
    """The work of the linear layers on a nested batch, over that on its sequences alone. Padding makes it about 2.5."""
    rows = [{name: x for name, x in row.items() if name != "labels"} for row in rows]
    with torch.no_grad(), _Products() as alone:
        for row in rows:
            stock(**padded(stock, [row]))
    with torch.no_grad(), _Products() as together:
        patched(**NestedCollator()(rows))
    return together.count / alone.count
