import pytest
import torch
import torch.nn.functional as F

from hf_nested import as_nested_tensor, nested_tensor
from tests.tensor.structures import assert_members

VOCABULARY = 5
# Shifted, the tokens divide by the batch size; are as many as it; and the longest has as many as the vocabulary.
LENGTHS = [(7, 2, 3), (3, 1, 2), (6, 3), (4, 4), (4,), (2, 2, 2)]


def sequences(lengths):
    logits = [torch.randn(n, VOCABULARY, dtype=torch.float64, requires_grad=True) for n in lengths]
    labels = [torch.randint(VOCABULARY, (n,)) for n in lengths]
    labels[0][-1] = -100
    return logits, labels


@pytest.mark.parametrize("lengths", LENGTHS)
def test_the_hand_written_language_model_loss(lengths):
    logits, labels = sequences(lengths)
    shifted = as_nested_tensor(logits)[..., :-1, :].contiguous()
    targets = nested_tensor(labels)[..., 1:].contiguous()
    terms = [F.cross_entropy(x[:-1], y[1:], reduction="none") for x, y in zip(logits, labels)]

    loss = F.cross_entropy(shifted.view(-1, VOCABULARY), targets.view(-1))
    assert_members(loss, torch.cat(terms).sum() / (targets != -100).sum(), logits)
    per_token = torch.nn.CrossEntropyLoss(reduction="none")(shifted.flatten(0, 1), targets.flatten()) * 1
    for viewed in (per_token.view(len(lengths), -1), per_token.view(targets.shape), per_token.view_as(targets)):
        assert_members(viewed, terms, logits)


def test_a_view_that_would_mix_sequences_raises():
    tokens = nested_tensor([[1, 2, 3], [4]]).view(-1)
    with pytest.raises(ValueError, match="would mix its sequences"):
        tokens.view(2, 2)
    with pytest.raises(ValueError, match="do not match"):
        tokens.view_as(nested_tensor([[1], [2, 3, 4]]))


@pytest.mark.parametrize("options", [{}, {"label_smoothing": 0.1}, {"weight": torch.arange(1.0, 6).double()}])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("form", ["nested", "dense labels", "dense logits", "probabilities"])
def test_cross_entropy_with_classes_second(form, reduction, options):
    logits, labels = sequences((3, 1, 5))
    if form == "probabilities":
        labels = [torch.rand_like(x).softmax(1) for x in logits]
    expected = F.cross_entropy(torch.cat(logits), torch.cat(labels), reduction=reduction, **options)
    scores, targets = as_nested_tensor(logits).mT, nested_tensor(labels)
    loss = F.cross_entropy(
        scores.to_padded_tensor(torch.nan) if form == "dense logits" else scores,
        targets.tensor if form == "dense labels" else targets.mT if form == "probabilities" else targets,
        reduction=reduction,
        **options,
    )
    assert_members(loss, list(expected.split([3, 1, 5])) if reduction == "none" else expected, logits)


@pytest.mark.parametrize("function", [F.cross_entropy, F.nll_loss])
def test_positions_as_classes(function):
    scores = [torch.randn(n, requires_grad=True) for n in (4, 2, 3)]
    expected = (function(scores[0], torch.tensor(3)) + function(scores[2], torch.tensor(0))) / 2
    assert_members(function(as_nested_tensor(scores), torch.tensor([3, -100, 0])), expected, scores)


@pytest.mark.parametrize(
    "function",
    [
        F.binary_cross_entropy,
        F.binary_cross_entropy_with_logits,
        F.huber_loss,
        F.l1_loss,
        F.mse_loss,
        F.poisson_nll_loss,
        F.smooth_l1_loss,
        F.soft_margin_loss,
    ],
)
def test_means_are_over_real_elements(function):
    inputs, targets = ([torch.rand(n, 2, requires_grad=grad) for n in (3, 1)] for grad in (True, False))
    for target in (nested_tensor(targets), nested_tensor(targets).to_padded_tensor(torch.nan)):
        assert_members(function(as_nested_tensor(inputs), target), function(*map(torch.cat, (inputs, targets))), inputs)
