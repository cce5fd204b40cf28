"""How a module gets another `forward` and stays the module that it was."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..stock import parameter_names, takes


class Override:
    """A `forward` in one module's own attributes, around the one that it had.

    Hooks would not do: PEFT and others call `forward` directly. Nor would a closure: this is an ordinary object that
    refers to its module, so a copy or a pickle of the model gets overrides that refer to the copy.
    """

    share_prefixes = True
    takes_nested_cache = False  # whether `forward` starts with `on_nested_cache`

    def __init__(self, module: nn.Module, linear: Callable[..., Tensor]) -> None:
        self.module = module
        self.previous: Callable[..., Any] | None = module.__dict__.get("forward")
        self.linear = linear  # see cpu_matmul
        self.active = True

    @staticmethod
    def of(module: nn.Module) -> Override | None:
        return module.__dict__.get("_hf_nested")

    @classmethod
    def install(cls, module: nn.Module, linear: Callable[..., Tensor] = F.linear) -> Any:
        if cls.of(module) is None:
            cls(module, linear).attach()
        return cls.of(module)

    def attach(self) -> None:
        # `torch.compile` would compile each layer anew, unless the `forward`s in it are methods of one function.
        forward = self if isinstance(self.module, PreTrainedModel) else self.__call__
        self.module.__dict__.update(forward=forward, _hf_nested=self, _replicate_for_data_parallel=self.replicate)

    def is_entered_by(self, forward: Any) -> bool:
        return forward is self or getattr(forward, "__self__", None) is self

    @staticmethod
    def remove(module: nn.Module) -> None:
        override: Any = module.__dict__.pop("_hf_nested", None)
        if override is None:
            return
        override.active = False  # whatever has wrapped it since, such as accelerate's autocast, still calls it
        del module.__dict__["_replicate_for_data_parallel"]
        if override.is_entered_by(module.__dict__.get("forward")):
            del module.__dict__["forward"]
            if override.previous is not None:
                module.__dict__["forward"] = override.previous

    def replicate(self) -> nn.Module:
        """`nn.DataParallel` copies a module's attributes as they are, which would run every replica on this one."""
        replica = type(self.module)._replicate_for_data_parallel(self.module)
        twin = object.__new__(type(self))
        twin.__dict__.update(self.__dict__, module=replica)
        replica.__dict__["_hf_nested"] = twin
        if self.is_entered_by(replica.__dict__.get("forward")):
            twin.attach()
        return replica

    def stock(self, *args: Any, **kwargs: Any) -> Any:
        if self.previous is not None:
            return self.previous(*args, **kwargs)
        return type(self.module).forward(self.module, *args, **kwargs)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.forward(*args, **kwargs) if self.active else self.stock(*args, **kwargs)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def takes(self, name: str) -> bool:
        return takes(self.module, name)

    def named(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """A call's arguments, all by name."""
        if not args:
            return kwargs
        names = parameter_names(type(self.module))
        if len(args) > len(names) or not kwargs.keys().isdisjoint(names[: len(args)]):
            inspect.signature(self).bind(*args, **kwargs)  # raises Python's own error
        return dict(zip(names, args), **kwargs)

    # `Trainer` and `generate` read the signature, and other libraries the function behind the method.

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return self.previous or type(self.module).forward.__get__(self.module)

    @property
    def __name__(self) -> str:
        return "forward"

    @property
    def __code__(self) -> Any:
        return type(self.module).forward.__code__
