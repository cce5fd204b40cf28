"""Real weights, against each sequence alone and against stock on the padded batch."""

import pytest
import torch
import transformers

from hf_nested import nested_tensor, patch_model, patch_report
from hf_nested.bench.contenders import twin
from tests.tiny import assert_close

pytestmark = pytest.mark.hub
TEXTS = ["Thanks!", "Ada Lovelace wrote to Charles Babbage from London about his Analytical Engine.", "Where is Paris?"]


@pytest.mark.parametrize(
    ("checkpoint", "task", "mode"),
    [
        ("google-t5/t5-small", "ForSeq2SeqLM", "packed"),
        ("google/flan-t5-small", "ForSeq2SeqLM", "packed"),
        ("sentence-transformers/all-mpnet-base-v2", "", "grouped"),
        ("answerdotai/ModernBERT-base", "ForMaskedLM", "packed"),
        ("FacebookAI/roberta-base", "ForMaskedLM", "packed"),
        ("dslim/bert-base-NER", "ForTokenClassification", "packed"),
        ("distilbert/distilbert-base-cased-distilled-squad", "ForQuestionAnswering", "packed"),
    ],
)
@torch.no_grad()
def test_text(checkpoint, task, mode):
    stock = getattr(transformers, f"AutoModel{task}").from_pretrained(checkpoint, dtype=torch.float32)
    patched = patch_model(twin(stock), strict=mode == "packed")
    assert set(patch_report(patched).modes.values()) == {mode}
    batch = transformers.AutoTokenizer.from_pretrained(checkpoint)(TEXTS, padding=True, return_tensors="pt")
    real = batch["attention_mask"].bool()
    inputs = {"input_ids": nested_tensor([ids[mask] for ids, mask in zip(batch["input_ids"], real)])}
    if stock.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = nested_tensor(inputs["input_ids"].unbind()[::-1])
        batch["decoder_input_ids"], real = inputs["decoder_input_ids"].tensor, inputs["decoder_input_ids"].mask
        batch["decoder_attention_mask"] = real.long()
    for index, member in enumerate(patched(**inputs)[0]):
        assert_close(member, stock(**{name: x[index][None] for name, x in inputs.items()})[0][0], 1e-4)
    assert_close(patched(**batch)[0][real], stock(**batch)[0][real], 1e-4)
    assert patch_report(patched).fallbacks == {}


@torch.no_grad()
def test_audio():
    stock = transformers.AutoModelForCTC.from_pretrained("facebook/wav2vec2-base-960h")
    patched, clips = patch_model(twin(stock)), [torch.randn(samples) for samples in (4000, 16000, 9000)]
    assert list(patch_report(patched).modes.values()) == ["packed"]
    for member, clip in zip(patched(nested_tensor(clips)).logits, clips):
        assert_close(member, stock(clip[None]).logits[0], 1e-3)
