"""Whether a model can run on a plain row of tokens whose keys lie elsewhere, as caching and sharing need it to."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ...generation import Runner
from ...stock import is_sharded
from ..batches.inputs import Inputs
from ..masking import interface
from ..override import Override
from ..probing.caching import kind_of_positions, why_no_nested_cache, why_no_token_types
from ..support import foreign_code

_NOISE = ("dropout", "jitter", "noise", "layerdrop")


def why_not(override: Override, alone: bool = False, inputs: Inputs | None = None) -> str | None:
    """Why a model cannot use a `NestedCache` for `inputs`. Probes run on first use, and again if hooks come or go."""
    if not override.takes_nested_cache:
        return "it runs the stock way"
    if not interface.route(override.module.config):
        return "it has an attention function of its own"
    unknown = "it was sharded before it could be probed"
    reason = _probed(override, why_no_nested_cache, alone, unknown)
    if not reason and inputs and inputs.get("token_type_ids") is not None:
        return _probed(override, why_no_token_types, alone, unknown)
    return reason


def positions_of(override: Override) -> str | None:
    return _probed(override, kind_of_positions, False, unknown=None)


def is_refuted(override: Override) -> bool:
    """Whether the probe has run, and failed."""
    return bool(vars(override).get("verdicts", {}).get((why_no_nested_cache.__name__, False)))


def _probed(override: Override, probe: Callable[[Runner], Any], alone: bool, unknown: Any) -> Any:
    model, verdicts, key = override.module, vars(override).setdefault("verdicts", {}), (probe.__name__, alone)
    if key not in verdicts:
        # A pass that the other processes do not join would wait for their shards for ever.
        if is_sharded(model):
            return unknown
        verdict = probe(Runner(model, override.stock, alone=alone))
        if verdict and all(parameter.is_meta for parameter in model.parameters()):
            return verdict  # it may yet get its weights
        verdicts[key] = verdict
    return verdicts[key]


def why_rows_differ(model: Any) -> str | None:
    """Why equal tokens after an equal history may get different hidden states."""
    for module in model.modules():
        for name, value in vars(module).items() if module.training else ():
            if type(value) in (float, int) and value > 0 and (name == "p" or any(word in name for word in _NOISE)):
                return f"{type(module).__name__} draws random numbers"
    return foreign_code(model)
