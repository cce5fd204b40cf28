import pytest
import torch

from benchmarks import tensor


def test_the_table_has_every_operation_and_contender(capsys):
    tensor.main(["--quick"])
    rows = [line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines()[4:]]
    assert [row[0] for row in rows[8:]] == ["construct", "sum", "mean", "amax", "softmax", "pad", "unpad"]
    assert all(len(row) == 8 and float(row[2].replace(",", "")) > 0 and row[3] != "–" for row in rows)
    assert "of copy bandwidth" in rows[-1][-1]


def test_a_wrong_result_is_never_timed():
    batch = tensor.Batch(tensor.QUICK_SIZES[0], "cpu", rounds=1)
    with pytest.raises(AssertionError):
        batch.time({tensor.OURS: lambda: torch.zeros(2)}, 1, expected=torch.ones(2))
