"""Unpadded attention as one operation of a compiled graph. The lengths are a tensor, so the graph is blind to them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from ...attention import Band
from ...tensor import Layout
from .masks import Carrier, TracedCarrier, own_kernel

_NO_LIMIT = -1


class _Packed(TracedCarrier):
    def __init__(self, numbers: Tensor) -> None:
        self.numbers = numbers

    def attend(self, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        if torch.is_autocast_enabled(device := query.device.type) and query.dtype != torch.float64:
            query, key, value = (tensor.to(torch.get_autocast_dtype(device)) for tensor in (query, key, value))
        seed = torch.randint(2**31 - 1, (), device="cpu") if options["dropout"] else None
        settings = (options[name] for name in ("scale", "softcap", "dropout", "stock"))
        return _attention(query, key, value, options["sinks"], self.numbers, seed, *settings)


def traced(carrier: Carrier) -> TracedCarrier:
    """The band, then the lengths of the keys, then those of the queries, as one tensor on the host."""
    band = [_NO_LIMIT if limit is None else limit for limit in carrier.band]
    lengths = carrier.keys.length_list() + (carrier.queries or carrier.keys).length_list()
    numbers = torch.tensor(band + lengths, device="cpu")
    torch._dynamo.maybe_mark_dynamic(numbers, 0)
    return _Packed(numbers)


@lru_cache(maxsize=16)  # so that a batch's layers share its index maps
def _carrier(numbers: tuple[int, ...]) -> Carrier:
    band, lengths = Band(*(None if limit == _NO_LIMIT else limit for limit in numbers[:3])), numbers[3:]
    keys, queries = lengths[: len(lengths) // 2], lengths[len(lengths) // 2 :]
    return Carrier(Layout.of(keys), band, None if queries == keys else Layout.of(queries))


@contextlib.contextmanager
def _seeded(seed: Tensor, device: torch.device) -> Iterator[None]:
    """The backward pass runs attention again, and must drop the same weights."""
    with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
        module: Any = torch.default_generator if device.type == "cpu" else torch.get_device_module(device)
        module.manual_seed(int(seed))
        yield


def _attend(query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, *rest: Any) -> Tensor:
    numbers, seed, scale, softcap, dropout, stock = rest
    options = {"scale": scale, "softcap": softcap, "dropout": dropout, "sinks": sinks, "preferred": own_kernel(stock)}
    with contextlib.nullcontext() if seed is None else _seeded(seed, query.device):
        return _carrier(tuple(numbers.tolist())).attend(query, key, value, **options).contiguous()


@contextlib.contextmanager
def _with_autograd() -> Iterator[None]:
    """torch runs an operation's code below autograd."""
    keys = torch._C.DispatchKey
    excluded = torch._C._dispatch_tls_local_exclude_set()
    for key in (keys.AutogradFunctionality, keys.AutogradOther, keys.AutogradNestedTensor, keys.ADInplaceOrView):
        excluded = excluded.remove(key)
    with torch._C._ForceDispatchKeyGuard(torch._C._dispatch_tls_local_include_set(), excluded), torch.enable_grad():
        yield


_ARGUMENTS = (
    "Tensor query, Tensor key, Tensor value, Tensor? sinks, Tensor numbers, Tensor? seed, "
    "float? scale, float? softcap, float dropout, str stock"
)
_TAGS = (torch.Tag.cudagraph_unsafe,)


@torch.library.custom_op("hf_nested::attention", mutates_args=(), schema=f"({_ARGUMENTS}) -> Tensor", tags=_TAGS)
def _attention(*arguments: Any) -> Tensor:
    if arguments[5] is None:
        return _attend(*arguments)
    with _with_autograd():  # kernels may draw their dropout differently when no gradient is needed
        return _attend(*_leaves(arguments), *arguments[4:]).detach()


@torch.library.custom_op(
    "hf_nested::attention_backward", mutates_args=(), schema=f"(Tensor grad, {_ARGUMENTS}) -> Tensor[]", tags=_TAGS
)
def _attention_backward(grad: Tensor, *arguments: Any) -> list[Tensor]:
    with _with_autograd():
        leaves = _leaves(arguments)
        grads = torch.autograd.grad(_attend(*leaves, *arguments[4:]), [x for x in leaves if x is not None], grad)
    return [each.clone(memory_format=torch.contiguous_format) for each in grads]


def _leaves(arguments: tuple[Any, ...]) -> list[Any]:
    return [None if tensor is None else tensor.detach().requires_grad_() for tensor in arguments[:4]]


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:6])
    ctx.settings = inputs[6:]


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    grads = _attention_backward(grad, *ctx.saved_tensors, *ctx.settings)
    return (*grads, *[None] * (10 - len(grads)))


_attention.register_autograd(_backward, setup_context=_save)
_attention.register_fake(lambda query, key, value, *_: value.new_empty(*query.shape[:2], value.shape[2]))
_attention_backward.register_fake(lambda _, *given: [x.new_empty(x.shape) for x in given[:4] if x is not None])
