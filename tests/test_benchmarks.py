"""The harness on tiny models, so that its first run on a GPU finds no typo."""

from pathlib import Path

import pytest
import yaml

from benchmarks.__main__ import main, read_workloads
from hf_nested.bench.contenders import ALTERNATIVES, OURS
from hf_nested.bench.generators import GENERATORS

CONFIGS = Path(__file__).parents[1] / "configs" / "benchmarks"
TINY = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4, "vocab_size": 64}


@pytest.mark.parametrize("path", sorted(CONFIGS.glob("*.yaml")), ids=lambda path: path.stem)
def test_configurations_name_real_contenders(path):
    for workload in read_workloads(path):
        assert set(workload.contenders) <= set(GENERATORS if workload.task == "generate" else OURS | ALTERNATIVES)


def test_the_gpu_workloads_run_shrunk_on_the_cpu(tmp_path, capsys):
    config = yaml.safe_load((CONFIGS / "gpu.yaml").read_text())
    for workload in config["workloads"]:
        heads = {"num_key_value_heads": 2} if "num_key_value_heads" in workload["model"] else {}
        workload |= {"model": workload["model"] | TINY | heads, "device": "cpu", "dtype": "float32", "rounds": 1}
        workload |= {"batch_size": 4, "batches": 2, "max_length": 400, "generate": {"max_new_tokens": 3}}
    (tmp_path / "tiny.yaml").write_text(yaml.safe_dump(config))
    assert main([str(tmp_path / "tiny.yaml")]) == 0
    rows = [line for line in capsys.readouterr().out.splitlines() if line.startswith("| ")][2:]
    assert len(rows) == sum(len(workload.contenders) for workload in read_workloads(tmp_path / "tiny.yaml"))
    assert not [row for row in rows if "WRONG" in row]


def test_a_wrong_result_fails_the_run(tmp_path, monkeypatch, capsys):
    workload = {"name": "tiny", "task": "encode", "model": TINY | {"model_type": "bert"}, "batch_size": 2}
    workload |= {"lengths": [[3, 1], [9, 1]], "contenders": ["padded", "nested"]}
    (tmp_path / "tiny.yaml").write_text(yaml.safe_dump({"workloads": [workload]}))
    monkeypatch.setitem(OURS, "nested", lambda model: lambda batch: ALTERNATIVES["padded"](model)(batch[::-1]))
    assert main([str(tmp_path / "tiny.yaml")]) == 1
    assert "WRONG" in capsys.readouterr().out
