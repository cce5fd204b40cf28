"""PEFT's adapters on a patched model."""

import copy

import peft
import pytest
import torch

from hf_nested import NestedTensor, nested_tensor, patch_model
from tests import tiny
from tests.integrations.common import assert_same_results
from tests.tiny import assert_close


def lora(**settings):
    return peft.LoraConfig(**{"r": 4, "target_modules": "all-linear", "init_lora_weights": False} | settings)


def adapted(config, model_type="llama", head="LM", patch_first=True):
    """A patched PEFT model, and a stock one."""
    stock = tiny.build(model_type, head)
    models = []
    for model in (patch_model(copy.deepcopy(stock)) if patch_first else copy.deepcopy(stock), stock):
        torch.manual_seed(1)
        models.append(peft.get_peft_model(model, copy.deepcopy(config)).eval())
    return (models[0] if patch_first else patch_model(models[0])), models[1]


@pytest.mark.parametrize("patch_first", [True, False])
@pytest.mark.parametrize(
    ("model_type", "head", "settings"),
    [
        ("llama", "LM", {"task_type": "CAUSAL_LM"}),
        ("llama", "LM", {"task_type": "CAUSAL_LM", "modules_to_save": ["lm_head", "embed_tokens", "norm"]}),
        ("llama", "LM", {"target_modules": ["lm_head", "embed_tokens", "q_proj"]}),
        ("qwen3", "LM", {"use_dora": True}),
        ("llama", "LM", {"trainable_token_indices": [5, 9, 11]}),
        ("gpt2", "LM", {"task_type": "CAUSAL_LM", "fan_in_fan_out": True}),
        ("bert", "SequenceClassification", {"task_type": "SEQ_CLS", "target_modules": ["query", "value"]}),
        ("roberta", "TokenClassification", {"task_type": "TOKEN_CLS", "target_modules": ["query", "dense"]}),
    ],
    ids=str,
)
def test_lora(attended, model_type, head, settings, patch_first):
    assert_same_results(*adapted(lora(**settings), model_type, head, patch_first))
    assert attended == [list(tiny.LENGTHS)] * 4  # two layers, two forms


def test_a_saved_copy_of_a_layer_trains_its_own_weights():
    ours, theirs = adapted(lora(target_modules=["q_proj"], modules_to_save=["layers.1", "lm_head"]))
    for model in (ours, theirs):
        torch.manual_seed(2)
        for name, parameter in model.named_parameters():
            if "modules_to_save" in name:
                parameter.data.add_(torch.randn_like(parameter), alpha=0.1)
    assert_same_results(ours, theirs)


@pytest.mark.parametrize("reentrant", [True, False])
def test_lora_with_checkpointing(attended, reentrant):
    models = adapted(lora(task_type="CAUSAL_LM"))
    for model in models:
        model.train().gradient_checkpointing_enable({"use_reentrant": reentrant})
        model.enable_input_require_grads()
    assert_same_results(*models)
    assert attended


def test_switching_disabling_and_merging(attended):
    ours, theirs = models = adapted(lora(task_type="CAUSAL_LM"))
    for model in models:
        torch.manual_seed(2)
        model.add_adapter("other", lora(task_type="CAUSAL_LM", target_modules=["v_proj", "down_proj"]))
        model.set_adapter("other")
    assert_same_results(ours, theirs)
    with ours.disable_adapter(), theirs.disable_adapter():
        assert_same_results(ours, theirs)
    merged = [model.merge_and_unload().requires_grad_() for model in models]
    attended.clear()
    assert_same_results(*merged)
    assert attended


def test_an_adapter_for_each_row():
    ours, theirs = models = adapted(lora(task_type="CAUSAL_LM"))
    for model in models:
        torch.manual_seed(2)
        model.add_adapter("other", lora(task_type="CAUSAL_LM"))
        model.eval()
    with torch.no_grad():
        assert_same_results(ours, theirs, adapter_names=["default", "other", "__base__"] * 2)


def test_activated_lora_starts_at_each_row_own_token():
    models = adapted(lora(task_type="CAUSAL_LM", alora_invocation_tokens=[9]))
    ids = torch.tensor([[5, 9, 6, 7, 8], [5, 6, 9, 7, tiny.PAD], [4, 9, 8, tiny.PAD, tiny.PAD]])
    ours, theirs = (model(input_ids=ids, attention_mask=ids != tiny.PAD).logits[ids != tiny.PAD] for model in models)
    assert_close(ours, theirs)
    with pytest.raises(ValueError, match="activated LoRA"):
        models[0](input_ids=nested_tensor([[5, 9, 6, 7], [4, 9, 8]]))


@pytest.mark.parametrize(
    "config",
    [
        peft.IA3Config(task_type="CAUSAL_LM", init_ia3_weights=False),
        peft.LoHaConfig(target_modules=["q_proj", "up_proj"], init_weights=False),
        peft.VeraConfig(r=4, target_modules=["q_proj"], init_weights=False),
        peft.LNTuningConfig(task_type="CAUSAL_LM"),
    ],
    ids=lambda config: config.peft_type.value,
)
def test_other_adapters_that_work_token_by_token(attended, config):
    assert_same_results(*adapted(config))
    assert attended


PROMPTS = [peft.PromptTuningConfig, peft.PrefixTuningConfig]


@pytest.mark.parametrize("patch_first", [True, False])
@pytest.mark.parametrize("config", PROMPTS)
@pytest.mark.parametrize(
    ("model_type", "head", "task"), [("llama", "LM", "CAUSAL_LM"), ("bert", "SequenceClassification", "SEQ_CLS")]
)
def test_prompt_learning(attended, config, model_type, head, task, patch_first):
    assert_same_results(*adapted(config(task_type=task, num_virtual_tokens=3), model_type, head, patch_first))
    if config is peft.PromptTuningConfig:
        assert attended == [[length + 3 for length in tiny.LENGTHS]] * 4


@pytest.mark.parametrize(
    "config", [lora(task_type="CAUSAL_LM"), *(kind(task_type="CAUSAL_LM", num_virtual_tokens=3) for kind in PROMPTS)]
)
def test_generation(config):
    ours, theirs = adapted(config)
    rows = [{"input_ids": row["input_ids"]} for row in tiny.examples(theirs)]
    batch, settings = tiny.padded(rows, "left"), {"max_new_tokens": 5, "do_sample": False}
    assert torch.equal(ours.generate(**batch, **settings), theirs.generate(**batch, **settings))

    sequences = ours.generate(input_ids=nested_tensor([row["input_ids"] for row in rows]), **settings)
    assert isinstance(sequences, NestedTensor)
    alone = [theirs.generate(input_ids=row["input_ids"][None], **settings)[0].tolist() for row in rows]
    assert sequences.tolist() == alone


def test_a_saved_adapter_loads_on_a_stock_model(tmp_path):
    stock, patched = tiny.pair("llama", "LM")
    ours = peft.get_peft_model(patched, lora(task_type="CAUSAL_LM", modules_to_save=["lm_head"])).eval()
    ours.save_pretrained(tmp_path)
    assert_same_results(ours, peft.PeftModel.from_pretrained(stock, tmp_path, is_trainable=True).eval())
