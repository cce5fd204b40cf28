"""Real checkpoints on real text, against stock."""

import copy

import pytest
import torch
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer, DataCollatorForSeq2Seq

from examples import demo
from hf_nested import NestedCollator, nested_tensor, patch_model
from hf_nested.cli.texts import docstrings

pytestmark = pytest.mark.hub
CHAT = "HuggingFaceTB/SmolLM2-135M-Instruct"


def test_thirty_steps_of_adamw_follow_the_stock_curve():
    tokenizer = AutoTokenizer.from_pretrained(CHAT)
    examples = [{"input_ids": ids[:24], "labels": ids[:24]} for ids in tokenizer(docstrings())["input_ids"]]
    stock = AutoModelForCausalLM.from_pretrained(CHAT, dtype=torch.float32, num_hidden_layers=2)
    ours, _, _ = demo.fine_tune(patch_model(copy.deepcopy(stock)), examples, NestedCollator(), 30)
    theirs, _, _ = demo.fine_tune(stock, examples, DataCollatorForSeq2Seq(tokenizer), 30)
    assert ours == pytest.approx(theirs, rel=5e-5) and len(ours) == 30 and ours[-1] < ours[0]


def test_embeddings():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    tokenizer, model, texts = (
        AutoTokenizer.from_pretrained(name),
        AutoModel.from_pretrained(name),
        docstrings()[:24],
    )
    examples = [tokenizer(text, truncation=True, max_length=200) for text in texts]
    with torch.inference_mode():
        expected = torch.cat([model(torch.tensor([x["input_ids"]])).last_hidden_state.mean(1) for x in examples])
        actual = patch_model(model)(**NestedCollator()(examples)).last_hidden_state.mean(1)
    torch.testing.assert_close(actual, expected, rtol=0, atol=2e-5)


@pytest.mark.parametrize("settings", [{"repetition_penalty": 1.2}, {"num_beams": 2}])
def test_chat(settings):
    tokenizer, model = (
        AutoTokenizer.from_pretrained(CHAT),
        AutoModelForCausalLM.from_pretrained(CHAT, dtype=torch.float32),
    )
    questions = ("Name a fruit.", "What is the capital of France? Answer in one word, and explain nothing.")
    chats = [[{"role": "user", "content": question}] for question in questions]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    expected = [model.generate(torch.tensor([ids]), max_new_tokens=8, **settings)[0] for ids in prompts]
    sequences = patch_model(model).generate(nested_tensor(prompts), max_new_tokens=8, **settings)
    assert tokenizer.batch_decode(sequences) == tokenizer.batch_decode(expected)
