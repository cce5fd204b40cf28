"""Liger-Kernel, in Triton's interpreter. It patches transformers for good, so it gets a process of its own."""

import copy
import importlib.util
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

from hf_nested import patch_model, patch_report
from tests import tiny
from tests.tiny import assert_close


@pytest.mark.skipif(not importlib.util.find_spec("liger_kernel"), reason="needs liger-kernel")
def test_liger():
    command, environment = [sys.executable, "-m", "tests.integrations.test_liger"], {"TRITON_INTERPRET": "1"}
    subprocess.run(command, cwd=Path(__file__).parents[2], env=os.environ | environment, check=True, timeout=300)


def main():
    import triton.language as tl
    from liger_kernel.transformers import apply_liger_kernel_to_llama

    apply_liger = partial(apply_liger_kernel_to_llama, swiglu=False)  # that kernel needs a compiler
    sys.modules["liger_kernel.ops.rms_norm"].rsqrt = lambda x: 1 / tl.sqrt(x)  # the interpreter has no libdevice

    stock = tiny.build("llama", "LM").train()
    rows = tiny.examples(stock, (5, 2, 3))
    batches = [tiny.nested(rows), tiny.padded(rows), tiny.padded(rows, "left")]  # the last one's loss reads padding
    losses = [stock(**batch).loss for batch in (batches[1], *batches[1:])]
    gradients = [tiny.gradients(stock, loss) for loss in losses]

    # `Trainer` applies Liger to a model that is patched already. It can also come first, or replace the classes.
    after, before = patch_model(copy.deepcopy(stock)), copy.deepcopy(stock)
    apply_liger(model=after)
    apply_liger(model=before)
    patch_model(before)
    apply_liger()
    built = type(stock)(stock.config).train()
    built.load_state_dict(stock.state_dict())
    for model in (after, before, patch_model(built)):
        for batch, loss, expected in zip(batches, losses, gradients):
            outputs = model(**batch)
            assert outputs.logits is None  # Liger's fused loss has run
            assert_close(outputs.loss, loss)
            assert_close(tiny.gradients(model, outputs.loss), expected)
        assert patch_report(model).padding_avoided == 10 and patch_report(model).fully_unpadded


if __name__ == "__main__":
    main()
