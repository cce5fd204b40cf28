"""What differs between the supported versions of transformers."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

from transformers import GenerationMixin

# The argument and the output were renamed; the newer versions take either name.
CACHE_NAMES = ("cache", "past_key_values")
CACHE = next(
    name for name in CACHE_NAMES if name in inspect.signature(GenerationMixin.prepare_inputs_for_generation).parameters
)


def cache_of(inputs: Mapping[str, Any]) -> Any:
    return next((inputs[name] for name in CACHE_NAMES if inputs.get(name) is not None), None)


def with_cache(inputs: Mapping[str, Any], cache: Any) -> dict[str, Any]:
    return {name: value for name, value in inputs.items() if name not in CACHE_NAMES} | {CACHE: cache}
