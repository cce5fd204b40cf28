"""Two gloo processes against one. They run every scenario in one launch, and each test reads its scenario's outcome."""

import datetime
import json
import os
import subprocess
import sys
import traceback
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from accelerate import FullyShardedDataParallelPlugin, ParallelismConfig
from accelerate.commands import launch
from accelerate.state import AcceleratorState
from accelerate.utils import fsdp2_prepare_model, prepare_multi_gpu_env
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments
from trl.trainer.utils import add_fused_lm_head

from hf_nested import NestedCollator, nested_tensor, patch_model, patch_report
from tests import tiny
from tests.integrations import common
from tests.tiny import assert_close

ROOT = Path(__file__).parents[2]
SCENARIOS = {}


def scenario(**variants):
    def register(function):
        for name, arguments in (variants or {"": ()}).items():
            SCENARIOS[f"{function.__name__} {name}".strip()] = function, arguments

    return register


def launch_environment(name):
    """What `accelerate launch` makes of one of our configurations."""
    options = ["--config_file", str(ROOT / "configs" / "accelerate" / f"{name}.yaml"), "script.py"]
    arguments, _, _ = launch._validate_launch_command(launch.launch_command_parser().parse_args(options))
    with mock.patch("accelerate.utils.launch.is_port_in_use", return_value=False):
        return arguments, prepare_multi_gpu_env(arguments)


def ddp(model):
    return torch.nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)


def fsdp2(model, **changes):
    """accelerate only launches FSDP on accelerators, so this calls the function with which it shards a model."""
    with mock.patch.dict(os.environ, launch_environment("fsdp2")[1]):
        plugin = FullyShardedDataParallelPlugin(**changes)
    mesh = dist.init_device_mesh("cpu", (2,), mesh_dim_names=("dp_shard",))
    parallelism = mock.Mock(fsdp_dim_names=["dp_shard"], tp_enabled=False)
    accelerator = mock.Mock(device=torch.device("cpu"), torch_device_mesh=mesh, parallelism_config=parallelism)
    accelerator.configure_mock(**{"state.fsdp_plugin": plugin, "mixed_precision": "no"})
    return fsdp2_prepare_model(accelerator, model)


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def assert_step_of_one_process(stock, patched, wrapped, rows, batch):
    """`rows` are those of both processes, and `batch` is this one's."""
    labels = sum(int((row["labels"][1:] != -100).sum()) for row in rows)
    patched.zero_grad()
    loss = wrapped(**batch, num_items_in_batch=labels).loss
    (loss * 2).backward()  # the processes' gradients are averaged
    gradients = {name: whole(weight.grad) for name, weight in patched.named_parameters() if weight.requires_grad}
    dist.all_reduce(loss := loss.detach())
    expected = stock(**tiny.padded(rows)).loss
    assert_close(loss, expected)
    assert_close(gradients, tiny.gradients(stock, expected))


def with_checkpoints(model):
    model.train().gradient_checkpointing_enable()
    return model


def with_lora(model):
    torch.manual_seed(1)
    return get_peft_model(model, LoraConfig(target_modules="all-linear", init_lora_weights=False))


def compiled_ddp(model):
    return torch.compile(ddp(model), backend="aot_eager")


@scenario(
    ddp=(ddp,),
    ddp_compiled=(compiled_ddp, with_checkpoints),
    ddp_checkpoints=(ddp, with_checkpoints),
    fsdp2=(fsdp2,),
    fsdp2_tied=(fsdp2, None, "gpt2"),
    fsdp2_checkpoints=(fsdp2, with_checkpoints),
    fsdp2_lora=(fsdp2, with_lora),
)
def routes(wrap, prepare=None, model_type="llama"):
    """The first process has an ordinary nested batch, and the second whatever takes another way."""
    stock, patched = tiny.pair(model_type, "LM", attention="eager")
    first, second, equal = (tiny.examples(stock, lengths) for lengths in ((9, 2, 5), (3, 14), (6, 6)))
    stock, patched = (prepare(stock), prepare(patched)) if prepare else (stock, patched)
    wrapped = wrap(patched)
    unlabelled = [row | {"labels": torch.full_like(row["labels"], -100)} for row in second]
    twins = [{name: torch.cat([x, x, x]) for name, x in second[1].items()}] * 2
    for rows, batch in [
        *((rows, tiny.nested(rows)) for rows in (second, unlabelled, equal, twins)),
        (second, tiny.padded(second)),
        (second, {**tiny.nested(second), "output_attentions": True}),
    ]:
        assert_step_of_one_process(stock, patched, wrapped, first + rows, batch if RANK else tiny.nested(first))
    assert patch_report(patched).padding_avoided


@scenario()
def sharded_model_that_runs_sequences_alone():
    stock, patched = tiny.pair("bert", "LM", chunk_size_feed_forward=1)
    rows = tiny.examples(stock, (3, 5, 2) if RANK else (4,))
    fully_shard(patched, mesh=dist.init_device_mesh("cpu", (2,)))
    with pytest.raises(ValueError, match="Pass padded batches"):
        patched(**tiny.nested(rows))


@scenario(ddp=(ddp,), fsdp2=(fsdp2,))
def trl_head(wrap):
    """The second process has no label."""
    stock, patched = tiny.pair("llama", "LM")
    rows = tiny.examples(stock, (9, 2, 5))
    add_fused_lm_head(patched)
    wrapped, batch = wrap(patched), {**tiny.padded(rows), "fused_lm_head": True}
    if RANK:
        batch["labels"].fill_(-100)
    for _ in range(2):
        assert_step_of_one_process(stock, patched, wrapped, rows, batch)


@scenario()
def sharded_inference():
    """One batch is large enough to be run in pieces, were the model whole."""
    stock, patched = tiny.pair("llama", "TokenClassification")
    rows = tiny.examples(stock, range(200, 400) if RANK else (3, 5))
    with torch.no_grad():
        assert_close(fsdp2(patched)(**tiny.nested(rows)).logits[1], stock(rows[1]["input_ids"][None]).logits[0])


@scenario()
def sharded_logits_of_a_training_step():
    stock, patched = tiny.pair("gpt2", "LM")
    rows = tiny.examples(stock)
    outputs = fsdp2(patched)(**tiny.nested(rows))
    outputs.loss.backward()
    assert_close(outputs.logits[0], stock(rows[0]["input_ids"][None]).logits[0])


@scenario()
def sharded_generation():
    stock, patched = tiny.pair("llama", "LM")
    prompts = [row["input_ids"] for row in tiny.examples(stock, (3, 8, 2) if RANK else (5,))]
    sequences = fsdp2(patched).generate(nested_tensor(prompts), max_new_tokens=3 + RANK, synced_gpus=True)
    assert sequences.tolist() == [stock.generate(x[None], max_new_tokens=3 + RANK)[0].tolist() for x in prompts]


@scenario(listed=(False,), streamed=(True,))
def trainer(is_streamed):
    """A step of both processes is one batch of all eight examples. The last batch of the prediction is uneven."""
    stock, patched = tiny.pair("llama", "LM")
    rows = [{k: v.tolist() for k, v in row.items()} for row in tiny.examples(stock, (9, 2, 5, 3, 14, 7, 2, 4))]
    data = Dataset.from_list(rows).to_iterable_dataset() if is_streamed else rows
    settings = {"max_steps": 1, "max_grad_norm": 0, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    settings["accelerator_config"] = {"dispatch_batches": False}
    arguments = TrainingArguments(FOLDER, per_device_eval_batch_size=2, **common.TRAINING | settings)
    trainer = Trainer(patched, arguments, NestedCollator(), data)
    loss = stock(**tiny.padded(rows)).loss
    assert trainer.train().training_loss == pytest.approx(loss.item(), rel=1e-5) and arguments.world_size == 2
    loss.backward()
    torch.optim.SGD(stock.parameters(), arguments.learning_rate).step()
    assert_close(dict(patched.state_dict()), dict(stock.state_dict()))

    predictions = trainer.predict(rows[:7]).predictions
    for logits, row in zip(predictions, rows[:7], strict=True):
        alone = stock(torch.tensor([row["input_ids"]])).logits[0].detach()
        np.testing.assert_allclose(logits[: len(alone)], alone, atol=1e-3)


@scenario()
def tensor_parallelism():
    stock = tiny.build("llama", "LM", vocab_size=68)
    stock.save_pretrained(f"{FOLDER}/whole")
    dist.barrier()
    theirs, ours = (AutoModelForCausalLM.from_pretrained(f"{FOLDER}/whole", tp_plan="auto") for _ in range(2))
    rows = tiny.examples(stock)
    expected = {k: whole(x) for k, x in tiny.gradients(theirs, theirs(**tiny.padded(rows)).loss).items()}
    for form in (tiny.nested, tiny.padded):
        loss = patch_model(ours)(**form(rows)).loss
        assert_close(loss, stock(**tiny.padded(rows)).loss)
        assert_close({k: whole(x) for k, x in tiny.gradients(ours, loss).items()}, expected)
    assert patch_report(ours).padding_avoided


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder, command = tmp_path_factory.mktemp("ranks"), [sys.executable, "-m", "tests.integrations.test_distributed"]
    shared = os.environ | {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}
    shared |= {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    ranks = [subprocess.Popen([*command, folder], cwd=ROOT, env=shared | {"RANK": r, "LOCAL_RANK": r}) for r in "01"]
    try:
        for rank in ranks:
            rank.wait(300)
    finally:
        for rank in ranks:
            rank.kill()
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in "01"]


@pytest.mark.parametrize("name", SCENARIOS)
def test_two_processes(outcomes, name):
    failures = [outcome.get(name, "it did not run") for outcome in outcomes]
    assert not any(failures), "\n".join(failures)


def test_a_nested_batch_is_not_dispatched_from_one_process():
    with pytest.raises(NotImplementedError, match="dispatch_batches"):
        dist.broadcast(nested_tensor([[4, 5], [6]]), 0)


def test_the_configurations():
    (ddp, _), (sharded, environment) = map(launch_environment, ("ddp", "fsdp2"))
    assert ddp.multi_gpu and not ddp.use_fsdp and sharded.use_fsdp and environment["FSDP_VERSION"] == "2"


@pytest.mark.parametrize("size", ["cp_size", "sp_size"])
def test_parallelism_that_splits_sequences(monkeypatch, attended, size):
    """Each process would hold a part of every row, so a padded batch stays as it is, and a nested one is refused."""
    stock, patched = tiny.pair("llama", "LM")
    rows, config = tiny.examples(stock), ParallelismConfig()
    setattr(config, size, 2)
    monkeypatch.setitem(AcceleratorState._shared_state, "parallelism_config", config)
    attended.clear()
    assert_close(patched(**tiny.padded(rows)).logits, stock(**tiny.padded(rows)).logits)
    assert not attended
    with pytest.raises(ValueError, match="context or sequence parallelism"):
        patched(**tiny.nested(rows))


if __name__ == "__main__":
    FOLDER, RANK, results = sys.argv[1], int(os.environ["RANK"]), {}
    timeout = datetime.timedelta(seconds=60)  # a process that is left waiting fails
    dist.init_process_group("gloo", f"file://{FOLDER}/store", timeout, 2, RANK)
    for name, (function, arguments) in SCENARIOS.items():
        torch.manual_seed(0)
        try:
            function(*arguments)
            dist.barrier()
            results[name] = ""
        except Exception:
            results[name] = traceback.format_exc()
        Path(FOLDER, f"{RANK}.json").write_text(json.dumps(results))
        if results[name]:
            break  # the processes may be out of step
    os._exit(0)  # gloo can abort an ordinary exit
