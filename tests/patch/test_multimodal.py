"""Audio clips of different lengths, and the language model of vision-language models."""

import copy

import pytest
import torch
import transformers
from transformers import AutoConfig

from hf_nested import NestedCollator, NestedTensor, patch_model, patch_report
from hf_nested.bench import parity
from hf_nested.patch.probing.miniature import miniature
from tests import tiny
from tests.tiny import assert_close

IMAGE, START = 70, 71
pytestmark = pytest.mark.usefixtures("torch_matmul")


def audio_pair(class_name, model_type="wav2vec2", **settings):
    settings = {"conv_dim": [16] * 3, "conv_stride": [5, 2, 2], "conv_kernel": [10, 3, 3]} | settings
    config = AutoConfig.for_model(model_type, num_conv_pos_embeddings=8, ctc_loss_reduction="sum", **settings)
    stock = miniature(getattr(transformers, class_name), config)
    return stock, patch_model(copy.deepcopy(stock))


def clips(labels=lambda length: torch.randint(1, 30, (length // 150,))):
    return [{"input_values": torch.randn(length), "labels": labels(length)} for length in (400, 1203, 777, 160)]


@pytest.mark.parametrize(
    ("class_name", "model_type", "settings", "mode"),
    [
        ("Wav2Vec2ForCTC", "wav2vec2", {}, "packed"),
        ("Wav2Vec2ForCTC", "wav2vec2", {"feat_extract_norm": "layer", "do_stable_layer_norm": True}, "packed"),
        ("Wav2Vec2ForCTC", "wav2vec2", {"add_adapter": True, "num_adapter_layers": 1}, "packed"),
        ("HubertForCTC", "hubert", {}, "packed"),
        ("WavLMForCTC", "wavlm", {}, "grouped"),
    ],
)
def test_each_clip_gets_what_it_gets_alone(class_name, model_type, settings, mode):
    stock, patched = audio_pair(class_name, model_type, **settings)
    rows = clips()
    outputs = patched(**NestedCollator()(rows))
    alone = [stock(**{name: x[None] for name, x in row.items()}) for row in rows]
    assert list(patch_report(patched).modes.values()) == [mode]
    assert isinstance(outputs.logits, NestedTensor)
    for member, expected in zip(outputs.logits, alone):
        assert_close(member, expected.logits[0])
    loss = sum(output.loss for output in alone)
    assert_close(outputs.loss, loss)
    assert_close(tiny.gradients(patched, outputs.loss), tiny.gradients(stock, loss), 1e-4)


def test_clips_are_classified_and_their_frames_are_packed():
    stock, patched = audio_pair("Wav2Vec2ForSequenceClassification")
    rows = clips(lambda length: length % 2)
    with tiny.Watch() as watch:
        logits = patched(**NestedCollator()(rows)).logits
    assert_close(logits, torch.cat([stock(row["input_values"][None]).logits for row in rows]))
    assert sum(int(stock._get_feat_extract_output_lengths(len(row["input_values"]))) for row in rows) in watch.rows


def test_padded_clips_keep_every_frame():
    """Decoding reads them all."""
    stock, patched = audio_pair("Wav2Vec2ForCTC", feat_extract_norm="layer")
    samples = NestedCollator()(clips())["input_values"]
    assert_close(*(model(samples.tensor, samples.mask.long()).logits for model in (patched, stock)))


def test_whisper_decodes_targets_of_different_lengths():
    config = AutoConfig.for_model("whisper", max_source_positions=6, num_mel_bins=8, begin_suppress_tokens=None)
    stock = miniature(transformers.WhisperForConditionalGeneration, config)
    patched = patch_model(copy.deepcopy(stock))
    rows = [{"input_features": torch.randn(8, 12), "labels": torch.randint(4, 60, (n,))} for n in (3, 9, 1, 6)]
    with tiny.Watch() as watch:
        outputs = patched(**NestedCollator()(rows))
    assert 19 in watch.rows and 36 not in watch.rows
    batch = {name: x.to_padded_tensor(-100) for name, x in NestedCollator()(rows).items()}
    expected = stock(**batch)
    assert_close(outputs.logits.values(), expected.logits[batch["labels"] != -100])
    assert_close(tiny.gradients(patched, outputs.loss), tiny.gradients(stock, expected.loss))


def vision_pair(model_type):
    config = AutoConfig.for_model(model_type)
    vision, text = config.vision_config, config.text_config
    config.image_token_id, text.pad_token_id = IMAGE, 0
    if model_type.startswith("qwen"):
        config.vision_start_token_id, vision.patch_size = START, 2
        vision.deepstack_visual_indexes = [0]
        text.rope_parameters = text.rope_parameters | {"mrope_section": [16, 24, 24]}
    else:
        vision.image_size, vision.patch_size, config.mm_tokens_per_image = 8, 4, 4
    stock = miniature(transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)], config)
    return stock, patch_model(copy.deepcopy(stock))


def vision_examples(model):
    """Each has an image of four tokens."""
    rows, model_type = [], model.config.model_type
    for before, after in ((1, 9), (6, 1), (2, 2)):
        text = torch.randint(4, 60, (before + after,))
        ids = torch.cat([text[:before], torch.tensor([START, *[IMAGE] * 4]), text[before:]])
        row = {"input_ids": ids, "labels": ids.masked_fill(ids >= IMAGE, -100), "pixel_values": torch.randn(1, 3, 8, 8)}
        row["labels"][0] = -100
        if model_type.startswith("qwen"):
            row |= {"pixel_values": torch.randn(16, 24), "image_grid_thw": torch.tensor([[1, 4, 4]])}
        if model_type != "llava":
            row["token_type_ids" if model_type == "gemma3" else "mm_token_type_ids"] = (ids == IMAGE).long()
        rows.append(row)
    return rows


def padded(rows, side):
    batch = dict(NestedCollator()(rows))
    batch["attention_mask"] = torch.ones_like(batch["input_ids"])
    return {
        name: x.values()
        if name in ("pixel_values", "image_grid_thw")
        else x.to_padded_tensor(-100 * (name == "labels"), side=side)
        for name, x in batch.items()
    }


@pytest.mark.parametrize("model_type", ["llava", "gemma3", "qwen2_vl", "qwen3_vl"])
def test_the_language_model_of_a_vision_language_model(model_type):
    stock, patched = vision_pair(model_type)
    rows = vision_examples(stock)
    tokens = sum(len(row["input_ids"]) for row in rows)
    with tiny.Watch() as watch:
        outputs = patched(**NestedCollator()(rows))
    assert tokens in watch.rows and 3 * 15 not in watch.rows
    for member, row in zip(outputs.logits, rows):
        assert_close(member, stock(**padded([row], "right")).logits[0])
    assert_close(tiny.gradients(patched, outputs.loss), tiny.gradients(stock, stock(**padded(rows, "right")).loss))

    for side in ("right", "left"):
        batch = padded(rows, side)
        with tiny.Watch() as watch:
            logits = patched(**batch).logits
        real = batch["attention_mask"].bool()
        assert tokens in watch.rows
        assert_close(logits[real], stock(**batch).logits[real])
    del batch["labels"]
    assert torch.equal(*(model.generate(**batch, max_new_tokens=4) for model in (patched, stock)))
    assert parity.generation(stock, patched, parity.examples(stock)) < parity.TOLERANCE
