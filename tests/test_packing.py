import accelerate
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st

from scl_finetune.model import kernels
from scl_finetune.model.families import family_of
from scl_finetune.model.features import features, why_padded
from scl_finetune.model.layout import plan
from scl_finetune.model.packing import traceable_pass
from scl_finetune.model.surgery import pool_in_model
from scl_finetune.model.walk import weights_of

TEXTS = tiny.demo().text.tolist()
# Short texts that share rows, equal ones that get a block of their own, and one long one.
MIXED = [*TEXTS[:12], *[TEXTS[20]] * 14, " ".join(TEXTS[:9]), ""]
CAN_AVERAGE = [family for family in tiny.PACKED if family != "modernbert"]


def stock(model, batch, pooling):
    output = model(**batch, output_hidden_states=True)
    hidden, mask = model.base_model(**batch)[0], batch["attention_mask"]
    if pooling == "mean":
        return (hidden * mask[..., None]).sum(1) / mask.sum(1, keepdim=True), output.logits
    position = [row.nonzero()[-1 if hasattr(model, "score") else 0, 0] for row in mask]
    return hidden[range(len(mask)), position], output.logits


def with_gradients(function, model, batch, pooling, autocast=False):
    model.zero_grad()
    with torch.autocast("cpu", enabled=autocast):
        embedding, logits = function(model, batch, pooling)
    (embedding.float().sin().mean() + logits.float().sin().mean()).backward()
    return {"embedding": embedding.float(), "logits": logits.float(), **tiny.gradients(model)}


def encode(family, pairs=False, side="right"):
    return dict(
        tiny.tokenizer(family)(
            MIXED,
            MIXED[::-1] if pairs else None,
            padding=True,
            padding_side=side,
            truncation=True,
            max_length=128,
            return_tensors="pt",
        )
    )


@pytest.mark.parametrize("family", tiny.PACKED)
@pytest.mark.parametrize(
    ("attention", "pairs", "pooling", "side", "checkpointing"),
    [
        ("eager", False, "cls", "right", None),
        ("eager", True, "mean", "right", {"use_reentrant": True}),
        ("sdpa", True, "cls", "right", {"use_reentrant": False}),
        ("sdpa", False, "mean", "right", None),
        ("sdpa", False, "cls", "left", None),
    ],
)
def test_outputs_and_every_gradient_equal_the_stock_model(family, attention, pairs, pooling, side, checkpointing):
    model, batch = (
        tiny.model(family, attention="eager" if family == "mpnet" else attention).train(),
        encode(family, pairs, side),
    )
    expected = with_gradients(stock, model, batch, pooling)
    if checkpointing and family != "mpnet":
        model.activation_checkpointing_enable(checkpointing)
    assert (why_padded(model, batch) is None) == (side == "right")
    tiny.assert_same(with_gradients(features, model, batch, pooling), expected)


@pytest.mark.parametrize("family", CAN_AVERAGE)
@pytest.mark.parametrize("thawed", [False, True])
def test_a_frozen_averaging_layer_works_on_one_row_a_text_and_equals_the_stock_model(family, thawed):
    model, batch = tiny.model(family).train(), encode(family)
    pool_in_model(model, "mean")
    parts, rows = family_of(model), []
    _, _, value, _ = parts.linears(parts.layers[-1].requires_grad_(thawed))
    expected = with_gradients(stock, model, batch, "cls")
    value.register_forward_pre_hook(lambda _, inputs: rows.append(len(inputs[0])))
    tiny.assert_same(with_gradients(features, model, batch, "cls"), expected)
    assert (rows == [len(MIXED)]) == (not thawed and family != "mpnet")  # its position bias weighs the tokens


@pytest.mark.parametrize("family", CAN_AVERAGE)
def test_the_pass_for_export_equals_the_stock_model(family):
    model, batch = tiny.model(family).eval(), encode(family, pairs=True)
    torch.testing.assert_close(traceable_pass(family_of(model), batch), stock(model, batch, "cls"))


@pytest.mark.parametrize("family", tiny.PACKED)
def test_autocast_is_as_near_float32_as_the_stock_model_is(family):
    model, batch = tiny.model(family).train(), encode(family)
    exact = with_gradients(stock, model, batch, "cls")

    def error(function):
        half = with_gradients(function, model, batch, "cls", autocast=True)
        return sum((half[name] - exact[name]).square().sum() for name in exact).sqrt()

    assert 0 < error(features) < 2 * error(stock)


@pytest.mark.parametrize("family", tiny.PADDED)
@pytest.mark.parametrize("side", ["left", "right"])
def test_other_families_take_the_stock_path(family, side):
    model, batch = tiny.model(family).train(), encode(family, side=side)
    assert "not proven" in why_padded(model, batch)
    tiny.assert_same(with_gradients(features, model, batch, "cls"), with_gradients(stock, model, batch, "cls"))


def test_a_subclass_takes_the_stock_path():
    model = tiny.model()
    model.__class__ = type("BertForSequenceClassification", (type(model),), {"__module__": __name__})
    assert "not proven" in why_padded(model, encode("bert"))


def test_a_model_with_offloaded_layers_takes_the_stock_path():
    model, batch = tiny.model().eval(), encode("bert")
    expected = stock(model, batch, "cls")
    places = dict.fromkeys(["bert.embeddings", "bert.encoder.layer.0", "bert.pooler", "classifier"], "cpu")
    accelerate.dispatch_model(model, places | {"bert.encoder.layer.1": "disk"}, offload_dir="offloaded")
    assert "device map" in why_padded(model, batch)
    tiny.assert_same(list(features(model, batch)), list(expected))


MODELS = {family: tiny.model(family).eval() for family in tiny.PACKED}


@given(
    st.sampled_from(tiny.PACKED),
    st.lists(st.lists(st.integers(0, 200), min_size=1, max_size=40), min_size=2, max_size=9),
    st.sampled_from(["cls", "mean"]),
)
def test_a_text_does_not_depend_on_its_neighbours(family, rows, pooling):
    together = features(MODELS[family], dict(tiny.tokenizer().pad({"input_ids": rows}, return_tensors="pt")), pooling)
    alone = features(MODELS[family], {"input_ids": torch.tensor(rows[:1])}, pooling, packing=False)
    tiny.assert_same([part[:1] for part in together], list(alone))


@pytest.mark.parametrize("family", tiny.PACKED)
def test_long_texts_of_one_length_go_in_several_blocks_with_the_same_gradients(family):
    torch.manual_seed(0)
    rows = [torch.randint(5, 200, (length,)).tolist() for length in [120] * 6 + [7, 3]]
    assert [block.rows for block in plan(list(map(len, rows)), torch.device("cpu")).blocks[:2]] == [4, 2]
    model, batch = tiny.model(family).train(), dict(tiny.tokenizer().pad({"input_ids": rows}, return_tensors="pt"))
    tiny.assert_same(with_gradients(features, model, batch, "cls"), with_gradients(stock, model, batch, "cls"))


@pytest.mark.parametrize(("shortest", "longest"), [(6, 24), (30, 90)])
def test_on_a_cpu_few_slots_are_unused(shortest, longest):
    torch.manual_seed(0)
    batches = torch.randint(shortest, longest, (50, 32))
    slots = sum(len(plan(lengths, torch.device("cpu")).owners) for lengths in batches.tolist())
    assert slots < 1.03 * batches.sum()


@given(st.lists(st.integers(1, 40) | st.integers(1, 200), min_size=1, max_size=70), st.booleans())
def test_layout_gives_each_token_its_own_slot_within_one_row(lengths, few_shapes):
    layout = plan(lengths, torch.device("cpu"), few_shapes)
    numbered = torch.arange(1, 200 * len(lengths) + 1).view(-1, 200)
    spread = layout.spread(numbered)
    assert spread.count_nonzero() == sum(lengths)
    for text, (start, length) in enumerate(zip(layout.starts, lengths, strict=True)):
        assert torch.equal(spread[start : start + length], numbered[text, :length])
    row_of_slot = [
        (at, row) for at, block in enumerate(layout.blocks) for row in range(block.rows) for _ in range(block.width)
    ]
    assert all(
        row_of_slot[start] == row_of_slot[start + length - 1]
        for start, length in zip(layout.starts, lengths, strict=True)
    )


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this build of torch has no oneDNN")
def test_onednn_route_gives_the_same_gradients(monkeypatch):
    monkeypatch.setattr(kernels, "onednn_is_faster", lambda: True)
    monkeypatch.setattr(kernels, "SMALL_PRODUCT", 0)
    model, batch = tiny.model().train(), encode("bert")
    with torch.profiler.profile() as profile:
        actual = with_gradients(features, model, batch, "cls")
    assert any("mkldnn" in event.name for event in profile.events())
    tiny.assert_same(actual, with_gradients(stock, model, batch, "cls"))


@pytest.mark.parametrize("p", [0.1, 0.5])
def test_dropout_drops_its_share_independently_and_keeps_the_mean(p):
    torch.manual_seed(0)
    ones = torch.ones(100_001, 4, requires_grad=True)
    dropped = kernels.dropout(ones, p)
    dropped.sum().backward()
    assert (dropped == 0).float().mean(0).tolist() == pytest.approx([p] * 4, abs=0.006)
    assert dropped.mean().item() == pytest.approx(1, abs=0.006)
    assert (dropped.T.corrcoef() - torch.eye(4)).abs().max() < 0.015
    assert torch.equal(ones.grad, dropped)


def test_attention_with_dropout_keeps_texts_apart_and_replays_under_checkpointing():
    model, batch = tiny.model(dropout=1e-9).train(), encode("bert")
    tiny.assert_same(with_gradients(features, model, batch, "cls"), with_gradients(stock, model, batch, "cls"))
    model, results = tiny.model(dropout=0.2).train(), []
    for _ in range(2):
        torch.manual_seed(1)
        results.append(with_gradients(features, model, batch, "cls"))
        model.activation_checkpointing_enable()
    tiny.assert_same(*results)


def test_the_quick_walk_finds_torchs_weights_and_a_tied_one_once():
    model = tiny.model()
    first, second = model.bert.encoder.layer[:2]
    second.output.dense.weight, second.intermediate = first.output.dense.weight, first.intermediate
    assert sorted(map(id, weights_of(model))) == sorted(map(id, model.parameters()))
