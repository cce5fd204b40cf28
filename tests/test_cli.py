"""`hf-nested check` and `hf-nested bench`, on tiny models in folders."""

import json

import pyarrow as pa
import pyarrow.parquet
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from hf_nested.cli.main import main
from hf_nested.cli.texts import read_texts
from tests import tiny

TEXTS = ["a b, c", "NA", "007", 'é "b"; a\nc', "a " * 30 + "b"]
QUOTED = ['"' + text.replace('"', '""') + '"' for text in TEXTS]
FILES = {
    "plain.jsonl": "".join(json.dumps({"id": 1, "text": text}) + "\n" for text in TEXTS),
    "windows.jsonl": "\ufeff" + "".join(json.dumps({"text": x}, ensure_ascii=False) + "\r\n\r\n" for x in TEXTS),
    "array [1].json": json.dumps([{"body": text} for text in TEXTS], indent=2),
    "plain.csv": "id,text\n" + "".join(f"1,{text}\n" for text in QUOTED),
    "excel.CSV": "\ufeffsep=;\r\nReviews, 2024;;\r\n\r\nid; Text ;\r\n"
    + "".join(f"1;{x};\r\n" for x in QUOTED)
    + ";;\r\n",
    "typed.csv": "id, text\n" + "".join(f"1, {text}\n" for text in QUOTED),
    "plain.tsv": "text\tid\n" + "".join(f"{text}\t1\n" for text in QUOTED),
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    words = Tokenizer(models.WordLevel({"?": 4, "a": 5, "b": 6, "c": 7}, unk_token="?"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    folders = {}
    for model_type in ("llama", "bert"):
        folders[model_type] = folder = str(tmp_path_factory.mktemp(model_type))
        tiny.build(model_type, "LM", max_position_embeddings=40).save_pretrained(folder)
        PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    return folders


def saved(folder, name, content):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return str(folder / name)


@pytest.mark.parametrize("name", FILES)
def test_files_as_people_save_them(tmp_path, name):
    assert [text for (text,) in read_texts(saved(tmp_path, name, FILES[name]), [], 99).values()] == TEXTS


def test_parquet_text_and_data_set_folders(tmp_path):
    pyarrow.parquet.write_table(pa.table({"q": TEXTS, "a": TEXTS[::-1]}), tmp_path / "train.parquet")
    for source in (tmp_path / "train.parquet", tmp_path):
        assert read_texts(str(source), ["q", "a"], 2) == {1: [TEXTS[0], TEXTS[4]], 2: [TEXTS[1], TEXTS[3]]}
    assert read_texts(saved(tmp_path, "lines.txt", "\ufeffa b\r\n\r\nc"), [], 9) == {1: ["a b"], 3: ["c"]}


@pytest.mark.parametrize(
    ("model_type", "task"), [("llama", "train"), ("llama", "generate"), ("bert", "encode"), ("bert", "train")]
)
def test_bench(folders, tmp_path, capsys, model_type, task):
    data, chart = saved(tmp_path, "texts.csv", FILES["plain.csv"]), tmp_path / "chart.png"
    options = ["--task", task, "--batch-size", "5", "--max-new-tokens", "3", "--json", "--plot", str(chart)]
    assert main(["bench", folders[model_type], "--data", data, *options]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["texts"], report["tokens"]) == (5, 43) and report["padding_share"] == pytest.approx(1 - 43 / 155)
    assert all(x["exact"] and x["tokens_per_second"] > 0 and x["peak_bytes"] > 0 for x in report["results"])
    assert chart.read_bytes().startswith(b"\x89PNG")


def test_bench_needs_no_data(folders, capsys):
    assert main(["bench", folders["bert"], "--batches", "1"]) == 0
    assert "is padding" in (printed := capsys.readouterr().out) and "| nested" in printed


@pytest.mark.parametrize(
    ("name", "content", "options", "cause"),
    [
        ("a.jsonl", '{"x": "a", "y": "b"}', [], "no column 'text', only x, y"),
        ("a.csv", "x,y\na,b", ["--column", "z"], "no column z"),
        ("a.csv", "text\na\nb, c", [], "line 3"),
        ("a.jsonl", '{"text": [1, 2]}', [], "is list, not text"),
        ("a.jsonl", '{"text": "a"}\n{"text": ', [], "a.jsonl: JSON parse error"),
        ("a.jsonl", "", [], "has no text"),
        ("a.txt", "a\n" + "a " * 41, [], "row 2 has 41 tokens, and the model takes 40"),
        ("a.txt", "\n", [], "has no text"),
        ("a.txt", "é".encode("utf-16"), [], "not UTF-8"),
        ("a.xlsx", "", [], "is not a .jsonl"),
        ("a.txt", "a", ["--task", "generate", "--max-new-tokens", "2"], "cannot generate"),
    ],
)
def test_bad_input_gets_one_line(folders, tmp_path, capsys, name, content, options, cause):
    assert main(["bench", folders["bert"], "--data", saved(tmp_path, name, content), *options]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line


def test_an_unknown_model(tmp_path, capsys):
    assert main(["check", str(tmp_path / "missing")]) == 2
    assert "cannot load the model" in capsys.readouterr().err


@pytest.mark.parametrize("model_type", ["llama", "bert"])
def test_check(folders, capsys, monkeypatch, model_type):
    assert main(["check", folders[model_type]]) == 0
    assert capsys.readouterr().out.count("ok (") == (6 if model_type == "llama" else 5)
    monkeypatch.setattr("hf_nested.cli.check.CHECKS", {"nested": lambda *args: 0.1})
    assert main(["check", folders[model_type]]) == 1
    assert "MISMATCH" in capsys.readouterr().out
    monkeypatch.setattr("hf_nested.cli.check.CHECKS", {"nested": lambda *args: int("x")})
    assert main(["check", folders[model_type]]) == 1
    assert "FAILS (ValueError" in capsys.readouterr().out
