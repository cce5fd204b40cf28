"""Rows of several documents, whose boundaries are only in `position_ids`."""

import pytest
import torch

from tests import tiny
from tests.tiny import assert_close

POSITIONS = {
    "one row": [[*range(7), 0, *range(5), *range(3)]],
    "each row its own": [[*range(6), *range(4)], [*range(10)], [*range(3, 9), 0, 0, 7, 8]],
    "the same for all rows": [[*range(5), *range(6)]],
}


@pytest.mark.parametrize("use_cache", [False, True])  # with a cache, stock lets the documents see each other
@pytest.mark.parametrize("case", POSITIONS)
@pytest.mark.parametrize("model_type", ["llama", "gemma2", "qwen3", "gpt2", "bert", "modernbert"])
def test_they_get_what_stock_gives(model_type, case, use_cache):
    stock, patched = tiny.pair(model_type, "LM")
    positions = torch.tensor(POSITIONS[case])
    ids = torch.randint(4, tiny.VOCAB, (1 if case == "one row" else 3, positions.shape[1]))
    batch = {"input_ids": ids, "labels": ids, "position_ids": positions, "use_cache": use_cache}
    ours, theirs = patched(**batch), stock(**batch)
    assert_close(ours.logits, theirs.logits)
    assert_close(tiny.gradients(patched, ours.loss), tiny.gradients(stock, theirs.loss))


def test_nothing_is_quadratic_in_the_row():
    stock, patched = tiny.pair("mistral", attention="eager")
    batch = {"input_ids": torch.randint(4, tiny.VOCAB, (1, 600)), "position_ids": torch.arange(600)[None] % 20}
    with tiny.Watch() as watch:
        hidden = patched(**batch, use_cache=False).last_hidden_state
    assert watch.largest < 600**2 / 4
    assert_close(hidden[:, 40:60], stock(batch["input_ids"][:, 40:60]).last_hidden_state)
