import math
from statistics import mean

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pytorch_metric_learning.losses import NTXentLoss, SupConLoss

from scl_finetune import SCLError, infonce_loss, supcon_in_loss, supcon_loss, triplet_loss
from scl_finetune.contrastive.negatives import Queue
from scl_finetune.contrastive.pairs import Batch, extend, within

LOSSES = [supcon_loss, supcon_in_loss, infonce_loss, triplet_loss]
LABELS = torch.tensor([0, 0, 0, 1, 1, 2, 2, 2, 2, 3])


def points(rows, seed=0):
    return torch.randn(rows, 6, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def anchors(embeddings, labels, count):
    """Each anchor's cosines with its positives and with its negatives, in plain floats."""
    rows = [[value / math.hypot(*row) for value in row] for row in embeddings.tolist()]
    for i in range(count):
        others = [(sum(a * b for a, b in zip(rows[i], row, strict=True)), j) for j, row in enumerate(rows) if j != i]
        positives = [cosine for cosine, j in others if labels[j] == labels[i]]
        if positives:
            yield positives, [cosine for cosine, j in others if labels[j] != labels[i]]


FORMULAS = {
    supcon_loss: lambda ps, ns: mean(-math.log(p / sum(ps + ns)) for p in ps),
    supcon_in_loss: lambda ps, ns: -math.log(mean(ps) / sum(ps + ns)),
    infonce_loss: lambda ps, ns: mean(-math.log(p / (p + sum(ns))) for p in ps),
}


@pytest.mark.parametrize("loss", FORMULAS)
@pytest.mark.parametrize("temperature", [0.05, 0.3, 1.0])
@pytest.mark.parametrize("count", [10, 6])
def test_softmax_losses_equal_a_loop(loss, temperature, count):
    embeddings = points(10)
    terms = [
        FORMULAS[loss](*([math.exp(cosine / temperature) for cosine in side] for side in sides))
        for sides in anchors(embeddings, LABELS, count)
    ]
    references = {"references": embeddings[count:], "reference_labels": LABELS[count:]} if count < 10 else {}
    for reduction, expected in [("mean", mean(terms)), ("sum", sum(terms))]:
        assert loss(embeddings[:count], LABELS[:count], temperature, reduction, **references).item() == pytest.approx(
            expected, rel=1e-10
        )


MINED = {
    "all": lambda ps, ns: [(p, n) for p in ps for n in ns],
    "batch-hard": lambda ps, ns: [(max(ps), min(ns))],
    "semi-hard": lambda ps, ns: [(p, min((n for n in ns if n > p), default=max(ns))) for p in ps],
}


@pytest.mark.parametrize("mining", MINED)
@pytest.mark.parametrize("distance", ["cosine", "euclidean"])
@pytest.mark.parametrize("margin", [0.2, 1.5])
def test_triplet_equals_a_loop(mining, distance, margin):
    apart = (lambda cosine: 1 - cosine) if distance == "cosine" else (lambda cosine: math.sqrt(2 - 2 * cosine))
    mined = (MINED[mining](list(map(apart, ps)), list(map(apart, ns))) for ps, ns in anchors(points(10), LABELS, 10))
    expected = mean(mean(max(p - n + margin, 0) for p, n in triplets) for triplets in mined)
    assert triplet_loss(points(10), LABELS, margin, distance=distance, mining=mining).item() == pytest.approx(
        expected, rel=1e-10
    )
    assert torch.autograd.gradcheck(
        lambda z: triplet_loss(z, LABELS, margin, distance=distance, mining=mining), points(10).requires_grad_()
    )


@pytest.mark.parametrize("loss", LOSSES)
def test_gradcheck(loss):
    inputs = (points(10).requires_grad_(), points(4, seed=1).requires_grad_())
    assert torch.autograd.gradcheck(
        lambda z, more: loss(z, LABELS, references=more, reference_labels=LABELS[2:6]), inputs
    )


def test_equal_to_pytorch_metric_learning():
    embeddings, labels = points(12), torch.arange(12) % 3
    torch.testing.assert_close(supcon_loss(embeddings, labels, 0.1), SupConLoss(0.1)(embeddings, labels))
    torch.testing.assert_close(infonce_loss(embeddings, labels, 0.1), NTXentLoss(0.1)(embeddings, labels))


def test_multi_label_positives_are_weighted_by_overlap():
    embeddings, hot = points(4), torch.tensor([[1, 1, 0], [1, 0, 0], [1, 1, 0], [0, 0, 1]])
    unit = torch.nn.functional.normalize(embeddings)
    log_p = (unit @ unit.T / 0.3).fill_diagonal_(-torch.inf).log_softmax(1)
    terms = [
        (0.5 * log_p[0, 1] + log_p[0, 2]) / 1.5,
        (log_p[1, 0] + log_p[1, 2]) / 2,
        (log_p[2, 0] + 0.5 * log_p[2, 1]) / 1.5,
    ]
    torch.testing.assert_close(supcon_loss(embeddings, hot), -sum(terms) / 3)


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("labels", [[0], [0, 1, 2], [1, 1, 1]])
def test_degenerate_batches_are_finite(loss, labels):
    embeddings = points(len(labels)).requires_grad_()
    value = loss(embeddings, torch.tensor(labels))
    value.backward()
    assert value.isfinite() and embeddings.grad.isfinite().all()
    assert value == 0 or len(set(labels)) < len(labels)


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_computed_in_float32(loss, dtype):
    embeddings = points(10).index_fill(0, torch.tensor(0), 0).to(dtype).requires_grad_()
    with torch.autocast("cpu", dtype):
        value = loss(embeddings, LABELS, 0.01)
    value.backward()
    assert value.dtype == torch.float32 and embeddings.grad.isfinite().all()
    assert value.item() == pytest.approx(loss(embeddings.double(), LABELS, 0.01).item(), rel=1e-5)
    assert loss(points(10) * 1e4, LABELS).item() == pytest.approx(loss(points(10), LABELS).item())


@pytest.mark.parametrize(
    "settings", [{"temperature": 0}, {"temperature": math.nan}, {"reduction": "max"}, {"references": points(2)}]
)
def test_bad_settings_are_refused(settings):
    with pytest.raises(SCLError):
        supcon_loss(points(10), LABELS, **settings)


def test_equal_texts_are_never_negatives_and_old_keys_of_a_text_are_left_out():
    batch = Batch(points(3), torch.tensor([0, 1, 1]), ids=torch.tensor([7, 7, 8]))
    pairs = extend(within(batch), batch, Batch(points(2), torch.tensor([0, 0]), ids=torch.tensor([7, 9])))
    assert pairs.positive.tolist() == [[0, 0, 0, 0, 1], [0, 0, 1, 0, 0], [0, 1, 0, 0, 0]]
    assert pairs.negative.int().tolist() == [[0, 0, 1, 0, 0], [0, 0, 0, 0, 1], [1, 0, 0, 1, 1]]


@given(st.sampled_from([1, 3, 7, 1000]), st.lists(st.integers(1, 9), min_size=1, max_size=8))
def test_queue_equals_a_list(size, batches):
    queue, pushed = Queue(size), []
    assert queue.draw(None, 0) is None
    for rows in batches:
        ids = torch.arange(len(pushed), len(pushed) + rows)
        queue.push(Batch(ids[:, None].float().requires_grad_(), ids % 2, ids))
        pushed += ids.tolist()
        keys, sample = queue.draw(None, 0), queue.draw(2, rows).ids.tolist()
        assert keys.ids.tolist() == keys.embeddings[:, 0].tolist() == pushed[-size:]
        assert not keys.embeddings.requires_grad
        assert len(set(sample)) == min(2, len(keys.ids)) and set(sample) <= set(pushed[-size:])
