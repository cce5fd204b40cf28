"""Each example with its own YAML file, on a tiny model and a local file."""

import importlib
import json
from pathlib import Path

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoConfig, AutoModelForSeq2SeqLM

from examples.common import read_data, read_settings
from tests import tiny
from tests.integrations import common
from tests.integrations.common import texts

CONFIGS = Path(__file__).parents[2] / "configs" / "examples"
CHAT = "{% for m in messages %}{{ m.content }} {{ '[BOS]' if m.role == 'user' else '[EOS]' }} {% endfor %}"
PAIRS = list(zip(texts(20, 1), texts(20, 2, longest=5)))


def settings_for(name, *options):
    return read_settings([str(CONFIGS / f"{name}.yaml"), *map(str, options)])


def run(name, folder, model, rows, *options):
    model.save_pretrained(folder / "model")
    common.tokenizer(not model.can_generate(), chat_template=CHAT).save_pretrained(folder / "model")
    columns = settings_for(name).columns
    (folder / "data.jsonl").write_text("".join(json.dumps(dict(zip(columns, row))) + "\n" for row in rows))
    settings = settings_for(name, "--model", folder / "model", "--data", folder / "data.jsonl", *options)
    return importlib.import_module(f"examples.{name}").main(settings)


def training(folder, steps, **more):
    settings = {"output_dir": str(folder / "out"), "max_steps": steps, "learning_rate": 0.01, "warmup_steps": 0}
    return "--training", json.dumps(settings | {"use_cpu": True, "disable_tqdm": True, "save_strategy": "no"} | more)


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_instruction_tuning(tmp_path, attended):
    rows = [(prompt, "w7 w8") for prompt, _ in PAIRS]
    metrics = run("instruction_tuning", tmp_path, tiny.build("llama", "LM"), rows, *training(tmp_path, 15))
    assert metrics["eval_loss"] < 2 and attended
    tuned = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "out")
    assert tuned.generate(torch.tensor([[20, 30, 2]]), max_new_tokens=5).tolist() == [[20, 30, 2, 7, 8, 3]]


def test_text_classification(tmp_path, attended):
    rows = [(" ".join([word] * size), label) for size in range(1, 11) for word, label in (("w5", "no"), ("w6", "yes"))]
    metrics = run("text_classification", tmp_path, tiny.build("bert"), rows, *training(tmp_path, 15))
    assert metrics["eval_accuracy"] == 1 and attended
    assert AutoConfig.from_pretrained(tmp_path / "out").id2label == {0: "no", 1: "yes"}


def test_token_classification(tmp_path, attended):
    rows = [(["w5", "w6 w7"] * size, ["A", "B"] * size) for size in range(1, 11)]
    metrics = run("token_classification", tmp_path, tiny.build("distilbert"), rows, *training(tmp_path, 15))
    assert metrics["eval_accuracy"] == 1 and attended
    with pytest.raises(SystemExit, match="1 tags for the 2 words"):
        run("token_classification", tmp_path, tiny.build("bert"), [(["w5", "w6"], ["A"])], *training(tmp_path, 1))


def test_summarisation(tmp_path, attended):
    rows, options = [(document, "w7 w8 [EOS]") for document, _ in PAIRS], training(tmp_path, 20, learning_rate=0.02)
    assert run("summarisation", tmp_path, common.seq2seq("t5"), rows, *options)["eval_word_f1"] == 1 and attended
    assert AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "out").config.model_type == "t5"


def test_embeddings(tmp_path, attended):
    stock, output = tiny.build("bert"), tmp_path / "out.jsonl"
    run("embeddings", tmp_path, stock, PAIRS, "--output", output, "--batch_size", 8)
    for line, (text, _) in zip(lines(output), PAIRS, strict=True):
        hidden = stock(**common.tokenizer(encoder=True)(text, return_tensors="pt")).last_hidden_state
        tiny.assert_close(torch.tensor([line["embedding"]]), torch.nn.functional.normalize(hidden.mean(1)))
    assert attended


def test_generation(tmp_path):
    stock, output, tokenizer = tiny.build("llama", "LM"), tmp_path / "out.jsonl", common.tokenizer()
    options = "--output", output, "--batch_size", 4, "--rows", 6, "--generate", "{max_new_tokens: 5}"
    run("generation", tmp_path, stock, PAIRS, *options)
    for line, (text, _) in zip(lines(output), PAIRS[:6], strict=True):
        prompt = tokenizer(f"{text} [BOS]", return_tensors="pt").input_ids
        alone = stock.generate(prompt, max_new_tokens=5)[0, prompt.shape[1] :]
        assert line == {"prompt": text, "answer": tokenizer.decode(alone, skip_special_tokens=True)}


def read(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    source = path.parent if path.stem == "train" else path
    return read_data(settings_for("text_classification", "--data", source), text=str, label=str).to_list()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", '\ufeffExport\r\n\r\nLabel ;Text\r\n7 ;"é, a"\r\n;\r\n8;NA\r\n'),
        ("a.tsv", "id\ttext\tlabel\n1\té, a\t7\n2\tNA\t8"),
        ("a.json", '[{"text": "é, a", "label": 7}, {"text": "NA", "label": 8}]'),
        ("as on the hub/train.jsonl", '{"text": "é, a", "label": 7}\n\n{"text": "NA", "label": 8}\n'),
    ],
)
def test_files_as_people_save_them(tmp_path, name, content):
    assert read(tmp_path / name, content) == [{"text": "é, a", "label": "7"}, {"text": "NA", "label": "8"}]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", "text,label\na,1\nb,\n", "'label' in row 2 is empty"),
        ("a.csv", "text,class\na,1\n", "no column 'label', only text, class"),
        ("a.csv", "text,label\n", "has no rows"),
        ("a.csv", "text,label\né,1\n".encode("cp1252"), "utf-8"),
        ("a.jsonl", '{"text": ["a"], "label": 1}', "'text' in row 1 must be text"),
        ("a.xlsx", "", "not a .jsonl"),
    ],
)
def test_a_file_that_cannot_be_read_says_why(tmp_path, name, content, cause):
    with pytest.raises(SystemExit, match=cause):
        read(tmp_path / name, content)
