"""`NestedCollator`."""

import copy
import pickle

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer, models
from torch.utils.data import DataLoader
from transformers import BatchEncoding, DataCollatorForLanguageModeling, PreTrainedTokenizerFast

from hf_nested import NestedBatch, NestedCollator, NestedTensor
from tests import tiny

IDS = [[5, 6, 7], [8], [9, 10]]
FORMS = {
    "list": lambda x: x,
    "tuple": lambda x: tuple(x) if isinstance(x, list) else x,
    "array": np.array,
    "narrow array": lambda x: np.array(x, np.int32) if np.array(x).dtype.kind == "i" else np.array(x),
    "tensor": torch.tensor,
    "narrow tensor": lambda x: torch.tensor(x).int() if torch.tensor(x).dtype == torch.int64 else torch.tensor(x),
}


@pytest.fixture(params=FORMS)
def rows(request):
    """A function from columns to examples, in each of the forms that values come in."""
    return lambda **columns: [dict(zip(columns, map(FORMS[request.param], row))) for row in zip(*columns.values())]


def contents(batch):
    return {name: x.tolist() if isinstance(x, torch.Tensor) else x for name, x in batch.items()}


def nested_names(batch):
    return {name for name, x in batch.items() if isinstance(x, NestedTensor)}


@pytest.mark.parametrize("ids", [IDS, [[1, 2], [3, 4], [5, 6]], [[1], [2], [3]], [[1, 2]]], ids=str)
def test_a_fields_kind_follows_from_its_type(rows, ids):
    count = len(ids)
    columns = {"input_ids": ids, "token_type_ids": ids, "labels": [[0.5, 1.0]] * count, "weight": [0.25] * count}
    columns |= {"start_positions": [0] * count, "scores": [[0.5] * len(x) for x in ids]}
    batch = NestedCollator()(rows(**columns))
    assert contents(batch) == columns
    assert nested_names(batch) == {"input_ids", "token_type_ids", "scores"}
    floats = ("labels", "weight", "scores")
    assert all(x.dtype == (torch.float32 if name in floats else torch.int64) for name, x in batch.items())
    assert batch["input_ids"].nested_layout is batch["token_type_ids"].nested_layout is batch["scores"].nested_layout


def test_arguments_override_the_kind(rows):
    hot, floats = [[1, 0], [0, 1], [1, 1]], [[0.5] * len(ids) for ids in IDS]
    batch = NestedCollator(dense=["label"])(rows(input_ids=IDS, label=hot))
    assert nested_names(batch) == {"input_ids"} and batch["labels"].tolist() == hot
    batch = NestedCollator(nested="labels")(rows(input_ids=IDS, labels=floats))
    assert nested_names(batch) == {"input_ids", "labels"} and batch["labels"].tolist() == floats
    with pytest.raises(ValueError, match=r"nested=\['labels'\]"):
        NestedCollator()(rows(input_ids=IDS, labels=floats))


@pytest.mark.parametrize("name", ["label", "label_ids"])
def test_label_becomes_labels(rows, name):
    assert contents(NestedCollator()(rows(input_ids=IDS, **{name: [2, 0, 1]})))["labels"] == [2, 0, 1]
    for order in ([name, "labels"], ["labels", name]):
        columns = {field: IDS if field == "labels" else [0, 0, 0] for field in order}
        assert contents(NestedCollator()(rows(input_ids=IDS, **columns))) == {"input_ids": IDS, "labels": IDS}


def test_bare_sequences_and_mixed_forms():
    assert contents(NestedCollator()([[5, 6, 7], np.array([8]), torch.tensor([9, 10])])) == {"input_ids": IDS}
    assert contents(NestedCollator()([BatchEncoding({"input_ids": ids}) for ids in IDS])) == {"input_ids": IDS}
    as_tokenizers_give_them = [
        {"input_ids": torch.tensor([ids]), "attention_mask": torch.ones(1, len(ids))} for ids in IDS
    ]
    assert contents(NestedCollator()(as_tokenizers_give_them)) == {"input_ids": IDS}


@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        ([[1, 2.5], [3]], torch.float32),
        ([[1, 2], [0.5]], torch.float32),
        ([[True, False], [True]], torch.bool),
        ([[], [2**62, -(2**62)]], torch.int64),
        ([[], []], torch.int64),
        ([1, 0.5], torch.float32),
        ([True, False], torch.bool),
        ([[[0, 1], [1, 2]], [[2, 3]]], torch.int64),
        ([[1, None], [2]], None),
        ([[1, "2"], [3]], None),
        (["one", "two"], None),
        ([{"a": 1}, None], None),
        ([2**70, 1], None),
    ],
    ids=str,
)
def test_no_value_is_bent_to_fit(values, dtype):
    batch = NestedCollator()([{"input_ids": [1], "other": value} for value in values])
    assert contents(batch)["other"] == values and getattr(batch["other"], "dtype", None) == dtype


def test_datasets_rows():
    datasets = pytest.importorskip("datasets")
    columns = {"input_ids": IDS, "attention_mask": [[1] * len(ids) for ids in IDS], "label": [2, 0, 1]}
    for form in (None, "numpy", "torch"):
        dataset = datasets.Dataset.from_dict(columns | {"text": list("abc")}).with_format(form)
        (batch,) = DataLoader(dataset, batch_size=3, collate_fn=NestedCollator())
        assert contents(batch) == {"input_ids": IDS, "labels": [2, 0, 1], "text": list("abc")}


def test_padding_is_stripped_on_either_side(rows):
    examples = rows(
        input_ids=[[5, 6, 7], [0, 0, 8], [9, 10, 0]],
        attention_mask=[[1, 1, 1], [0, 0, 1], [1, 1, 0]],
        labels=[[1, 2, 3], [-100, -100, 4], [5, 6, -100]],
        start_positions=[1, 2, 0],
        tags=[[1, 2], [3, 4], [5, 6]],
    )
    before = copy.deepcopy(examples)
    expected = {"labels": [[1, 2, 3], [4], [5, 6]], "start_positions": [1, 0, 0], "tags": [[1, 2], [3, 4], [5, 6]]}
    assert contents(NestedCollator()(examples)) == {"input_ids": IDS, **expected}
    torch.testing.assert_close(examples, before)


def test_only_the_mask_marks_padding(rows):
    ids = [[0, 5, 0], [0]]
    assert contents(NestedCollator()(rows(input_ids=ids, attention_mask=[[1, 1, 1], [1]]))) == {"input_ids": ids}
    batch = NestedCollator()(rows(input_ids=[[5, 6, 7, 0], [0, 0]], attention_mask=[[1, 0, 1, 0], [0, 0]]))
    assert contents(batch) == {"input_ids": [[5, 6, 7], []], "attention_mask": [[1, 0, 1], []]}


def test_segment_numbers_count_as_real_as_they_do_for_stock_models(rows):
    columns = {"input_ids": [[5, 6, 7], [8]], "attention_mask": [[1, 1, 2], [1]]}
    assert contents(NestedCollator()(rows(**columns))) == {"input_ids": columns["input_ids"]}


def test_sources_and_targets_have_their_own_padding(rows):
    source = {"input_ids": [[5, 0, 0], [6, 7, 0]], "attention_mask": [[1, 0, 0], [1, 1, 0]]}
    batch = NestedCollator()(rows(**source, labels=[[3, 4, 5], [8]]))
    assert contents(batch) == {"input_ids": [[5], [6, 7]], "labels": [[3, 4, 5], [8]]}
    target = {"decoder_input_ids": [[2, 3, 0], [2]], "decoder_attention_mask": [[1, 1, 0], [1]]}
    batch = NestedCollator()(rows(**source, **target, labels=[[3, 4, -100], [8]]))
    assert contents(batch) == {"input_ids": [[5], [6, 7]], "decoder_input_ids": [[2, 3], [2]], "labels": [[3, 4], [8]]}


def test_multiple_choice():
    ids, masks = [[[5, 6], [7, 0]], [[8], [9, 10, 11]]], [[[1, 1], [1, 0]], [[1], [1, 1, 1]]]
    batch = NestedCollator()([{"input_ids": x, "attention_mask": mask, "label": 1} for x, mask in zip(ids, masks)])
    assert contents(batch) == {"input_ids": [[[5, 6], [7]], ids[1]], "labels": [1, 1]}
    assert batch["input_ids"].shape == (2, 2, 3)


def test_embeddings_keep_their_gradient():
    embeds = [torch.randn(length, 4, requires_grad=True) for length in (3, 2)]
    masks = [[0, 1, 1], [1, 1]]
    batch = NestedCollator()([{"inputs_embeds": x, "attention_mask": mask} for x, mask in zip(embeds, masks)])
    batch["inputs_embeds"].sum().backward()
    assert [x.grad[:, 0].tolist() for x in embeds] == masks


def test_causal_labels_are_derived_only_where_there_are_none(rows):
    assert "labels" not in NestedCollator()(rows(input_ids=IDS))
    collator = NestedCollator("causal_lm")
    batch = collator(rows(input_ids=IDS))
    assert contents(batch) == {"input_ids": IDS, "labels": IDS} and batch["labels"].tensor[1, 1] == -100
    batch["labels"].values().zero_()
    assert batch["input_ids"].tolist() == IDS
    examples = rows(input_ids=IDS[:2]) + rows(input_ids=IDS[2:], labels=[[-100, 10]])
    assert collator(examples)["labels"].tolist() == [*IDS[:2], [-100, 10]]
    # The pad token is also the end of the text, which must be learnt.
    assert collator(rows(input_ids=[[5, 2, 2]], attention_mask=[[1, 1, 0]]))["labels"].tolist() == [[5, 2]]


def tokenizer(**options):
    names = ["[UNK]", "[PAD]", "[CLS]", "[MASK]", *map(str, range(4, tiny.VOCAB))]
    words = Tokenizer(models.WordLevel({name: index for index, name in enumerate(names)}, "[UNK]"))
    special = dict(zip(("unk_token", "pad_token", "cls_token", "mask_token"), names))
    return PreTrainedTokenizerFast(tokenizer_object=words, **special, **options)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("seed", [None, 3])
@pytest.mark.parametrize("marked", [False, True])
def test_masked_lm_masks_what_the_stock_collator_masks(side, seed, marked):
    examples = [{"input_ids": [2, *torch.randint(4, tiny.VOCAB, (n,)).tolist()]} for n in (40, 0, 17, 90)]
    for example in examples if marked else ():
        example["special_tokens_mask"] = [int(token < 20) for token in example["input_ids"]]
    options = {"tokenizer": tokenizer(padding_side=side), "mlm_probability": 0.4, "seed": seed}
    results = []
    for collator in (NestedCollator("masked_lm", **options), DataCollatorForLanguageModeling(**options)):
        torch.manual_seed(1)
        results.append([collator(copy.deepcopy(examples)) for _ in range(2)])
    for ours, theirs in zip(*results):
        assert set(ours) == {"input_ids", "labels"} and (theirs["labels"] != -100).sum() > 20
        assert torch.equal(ours["input_ids"].to_padded_tensor(1, side=side), theirs["input_ids"])
        assert torch.equal(ours["labels"].to_padded_tensor(side=side), theirs["labels"])


def test_to_moves_every_tensor():
    batch = NestedCollator()([{"input_ids": ids, "label": 1, "text": "a"} for ids in IDS]).to("meta")
    assert type(batch) is NestedBatch and batch["text"] == ["a"] * 3
    assert batch["input_ids"].values().is_meta and batch["labels"].is_meta and batch["input_ids"].shape == (3, 3)


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers(method):
    examples = [{"input_ids": ids, "attention_mask": [1] * len(ids), "weight": 0.5} for ids in IDS * 2]
    options = {"num_workers": 1, "multiprocessing_context": method}
    batches = list(DataLoader(examples, 3, collate_fn=NestedCollator("causal_lm"), **options))
    assert [contents(batch) for batch in batches] == [{"input_ids": IDS, "weight": [0.5] * 3, "labels": IDS}] * 2
    assert all(type(x) is NestedBatch and x["labels"].nested_layout is x["input_ids"].nested_layout for x in batches)


def test_a_masking_collator_can_be_sent_to_a_worker():
    collator = NestedCollator("masked_lm", tokenizer=tokenizer(), seed=1, mlm_probability=0.5)
    assert contents(pickle.loads(pickle.dumps(collator))(IDS)) == contents(collator(IDS))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_pinning_reaches_every_buffer(monkeypatch, device):
    examples = [{"input_ids": ids, "label": 1} for ids in IDS]
    if device == "cuda":
        (batch,) = DataLoader(examples, 3, collate_fn=NestedCollator(), pin_memory=True)
        assert batch["input_ids"].values().is_pinned() and batch["labels"].is_pinned()
        assert contents(batch.to(device, non_blocking=True)) == {"input_ids": IDS, "labels": [1] * 3}
        return
    with torch.library._scoped_library("aten", "IMPL") as library:  # without an accelerator, mark what would be pinned
        library.impl("_pin_memory", lambda tensor, device=None: -tensor, "CPU")
        batch = torch.utils.data._utils.pin_memory.pin_memory(NestedCollator()(examples))
    assert type(batch) is NestedBatch
    assert contents(batch) == {"input_ids": [[-x for x in ids] for ids in IDS], "labels": [-1] * 3}


@pytest.mark.parametrize("lengths", [tiny.LENGTHS, (4, 4), (5,)], ids=str)
@pytest.mark.parametrize("head", ["", "LM", "SequenceClassification"])
@pytest.mark.parametrize("model_type", tiny.CONFIGS)
def test_an_unpatched_model_is_right_or_names_patch_model(model_type, head, lengths):
    model = tiny.build(model_type, head)
    examples = tiny.examples(model, lengths)
    try:
        output = model(**NestedCollator()(examples))
    except Exception as error:
        assert "patch_model" in str(error)
        return
    name = "logits" if head else "last_hidden_state"
    for ours, example in zip(output[name], examples):
        tiny.assert_close(ours, model(example["input_ids"][None])[name][0])
    if head:
        tiny.assert_close(output.loss, model(**tiny.padded(examples)).loss)


@pytest.mark.parametrize(
    ("options", "examples", "message"),
    [
        ({"task": "translation"}, IDS, "task must be"),
        ({"task": "masked_lm"}, IDS, "tokenizer="),
        ({"dense": ["label"], "nested": ["labels"]}, IDS, "both dense and nested"),
        ({"nested": ["label"]}, [{"label": 1}], "cannot nest 'labels'"),
        ({}, [], "no examples"),
        ({}, {"input_ids": IDS}, "list of examples"),
        ({}, [[1], "some text"], "example 1 is text"),
        ({}, [{"input_ids": [1], "label": "spam"}], "map class names"),
        ({}, [{"input_ids": [1], "label": 0}, {"input_ids": [1]}], "example 1 has no 'labels'"),
        ({}, [{"input_ids": [1, 2], "attention_mask": [1]}], "2 tokens, but a mask of 1"),
        ({}, [{"input_ids": [[1], [2]]}, {"input_ids": [[1]]}], "number of choices"),
        ({"task": "causal_lm"}, [{"text": "a"}], "needs 'input_ids'"),
        ({"task": "causal_lm"}, [{"input_ids": [1, 2], "label": 0}], "one label for each token"),
        ({"task": "causal_lm"}, [{"input_ids": [1, 2], "labels": [2]}], "one label for each token"),
    ],
)
def test_bad_input_is_named(options, examples, message):
    with pytest.raises((TypeError, ValueError), match=message):
        NestedCollator(**options)(examples)
