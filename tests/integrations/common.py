"""A tokenizer, text and training settings for the tiny models."""

import random

import torch
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForSeq2SeqLM, PreTrainedTokenizerFast

from tests import tiny

SPECIAL = {"unk_token": "[UNK]", "pad_token": "[PAD]", "bos_token": "[BOS]", "eos_token": "[EOS]", "mask_token": "[M]"}
WORDS = [f"w{index}" for index in range(len(SPECIAL), tiny.VOCAB)]

# Adam would turn the rounding of a gradient near zero into a whole step.
TRAINING = {"optim": "sgd", "learning_rate": 0.01, "max_steps": 3, "per_device_train_batch_size": 4, "use_cpu": True}
TRAINING |= {"logging_steps": 1, "save_strategy": "no", "report_to": [], "disable_tqdm": True, "bf16": False}


def tokenizer(encoder=False, **options):
    """One token a word. An encoder's puts marks around the text."""
    words = Tokenizer(models.WordLevel({word: i for i, word in enumerate([*SPECIAL.values(), *WORDS])}, "[UNK]"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    if encoder:
        marks = [("[BOS]", 2), ("[EOS]", 3)]
        words.post_processor = processors.TemplateProcessing("[BOS] $A [EOS]", "[BOS] $A [EOS] $B:1 [EOS]:1", marks)
    return PreTrainedTokenizerFast(tokenizer_object=words, model_max_length=64, **SPECIAL | options)


def texts(count, seed=0, longest=12):
    chance = random.Random(seed)
    return [" ".join(chance.choices(WORDS, k=chance.randint(2, longest))) for _ in range(count)]


def seq2seq(model_type):
    sizes = {
        "t5": {"d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4, "dropout_rate": 0.0},
        "bart": {"dropout": 0.0, "init_std": 0.2, "forced_eos_token_id": None}
        | {
            f"{side}_{name}": size
            for side in ("encoder", "decoder")
            for name, size in (("layers", 2), ("attention_heads", 4), ("ffn_dim", 48))
        },
    }
    tokens = {"vocab_size": tiny.VOCAB, "pad_token_id": tiny.PAD, "eos_token_id": 3, "decoder_start_token_id": 2}
    config = AutoConfig.for_model(model_type, d_model=32, **tokens, **sizes[model_type])
    return AutoModelForSeq2SeqLM.from_config(config).eval()


def history(trainer):
    """Train. Every figure that was logged, except those of time."""
    torch.manual_seed(0)
    trainer.train()
    timed = ("time", "second", "mfu", "flos")
    return {
        f"{step} {name}": torch.tensor(float(value))
        for step, entry in enumerate(trainer.state.log_history)
        for name, value in entry.items()
        if not any(word in name for word in timed)
    }


def assert_same_training(ours, theirs):
    torch.testing.assert_close(history(ours), history(theirs), rtol=2e-4, atol=2e-5, equal_nan=True)
    tiny.assert_close(dict(ours.model.state_dict()), dict(theirs.model.state_dict()))


def assert_same_results(ours, theirs, tolerance=3e-5, **arguments):
    """The loss, the gradients and each example's logits."""
    rows = tiny.examples(theirs.get_base_model() if hasattr(theirs, "get_base_model") else theirs)
    expected = theirs(**tiny.padded(rows), **arguments)
    gradients = tiny.gradients(theirs, expected.loss) if expected.loss.requires_grad else None
    for form in (tiny.nested, tiny.padded):
        outputs = ours(**form(rows), **arguments)
        tiny.assert_close(outputs.loss, expected.loss, tolerance)
        assert outputs.logits.shape == expected.logits.shape
        added = expected.logits.shape[1] - max(tiny.LENGTHS)  # by a soft prompt
        for logits, wanted, length in zip(outputs.logits, expected.logits, tiny.LENGTHS):
            end = length + added if wanted.dim() > 1 else None
            tiny.assert_close(logits[:end], wanted[:end], tolerance)
        if gradients:
            tiny.assert_close(tiny.gradients(ours, outputs.loss), gradients, tolerance)
