"""Views, queues, the gradient cache and several processes."""

import math
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import tiny
import torch
import transformers
from two_processes import CASES

from scl_finetune import supcon_loss
from scl_finetune.model.batching import joined
from scl_finetune.model.features import features
from scl_finetune.training import gradcache
from scl_finetune.training.augment import edited, make_edit
from scl_finetune.training.trainer import _AfterUpdate
from scl_finetune.training.views import text_ids


def embedded(model, rows, prefix=""):
    batch = tiny.tokenizer().pad({"input_ids": list(rows[f"{prefix}input_ids"])}, return_tensors="pt")
    return torch.nn.functional.normalize(model.base_model(**batch)[0][:, 0])


def logged(trainer, name="scl_loss"):
    trainer.train()
    return [entry[name] for entry in trainer.state.log_history if name in entry]


STILL = {"learning_rate": 0.0, "logging_steps": 1, "train_sampling_strategy": "sequential", "num_train_epochs": 1}


@pytest.mark.parametrize("loss", ["supcon", "supcon-in", "infonce", "triplet"])
@pytest.mark.parametrize("negatives", ["batch", "bank", "moco"])
@pytest.mark.parametrize("mode", ["supervised", "simcse"])
def test_every_combination_gives_the_padded_paths_gradients(loss, negatives, mode, caplog):
    rows = tiny.dataset(roles=["positive"] if mode == "simcse" else [])

    def gradients(**changes):
        settings = {"loss": loss, "negatives": negatives, "mode": mode, "scl_lambda": 1} | changes
        return tiny.step_gradients("out", tiny.model(), rows, **settings)[1]

    packed, name = gradients(), "bert.embeddings.word_embeddings.weight"
    assert "packed path" in caplog.text and packed[name].any()
    tiny.assert_same(packed, gradients(packing=False))
    if negatives != "batch":
        assert not torch.allclose(packed[name], gradients(queue_size=1)[name])


def test_a_bank_adds_the_earlier_batch_as_references():
    rows, model = tiny.dataset(), tiny.model()
    embeddings, labels = embedded(model, rows), torch.tensor(rows["label"])
    second = supcon_loss(embeddings[8:], labels[8:], references=embeddings[:8], reference_labels=labels[:8])
    expected = [supcon_loss(embeddings[:8], labels[:8]).item(), second.item()]
    assert logged(tiny.trainer("out", model, rows, negatives="bank", **STILL)) == pytest.approx(expected, rel=1e-5)


def test_supervised_simcse_and_given_triplets_equal_their_formulas():
    rows, model = tiny.dataset(4, roles=["positive", "negative"]), tiny.model()
    anchor, positive, negative = (embedded(model, rows, prefix) for prefix in ("", "positive_", "negative_"))
    scores = (torch.cat([anchor, positive]) @ torch.cat([anchor, positive, negative]).T / 0.3).fill_diagonal_(-math.inf)
    expected = torch.nn.functional.cross_entropy(scores, torch.arange(8).roll(4))
    settings = STILL | {"mode": "simcse", "projection": False}
    assert logged(tiny.trainer("out", model, rows, **settings)) == pytest.approx([expected.item()], rel=1e-5)
    expected = torch.nn.functional.triplet_margin_loss(anchor, positive, negative, margin=0.1)
    triplet = {"loss": "triplet", "mining": "given", "distance": "euclidean", "margin": 0.1}
    assert logged(tiny.trainer("out", model, rows, **settings | triplet)) == pytest.approx([expected.item()], abs=1e-5)


def test_moco_contrasts_with_current_keys_and_the_queue_before_this_step():
    rows, model = tiny.dataset(16, roles=["positive"]), tiny.model()
    queries, keys = embedded(model, rows), embedded(model, rows, "positive_")
    first = torch.nn.functional.cross_entropy(queries[:8] @ keys[:8].T / 0.3, torch.arange(8))
    second = torch.nn.functional.cross_entropy(queries[8:] @ keys[3:].T / 0.3, torch.arange(5, 13))
    trainer = tiny.trainer("out", model, rows, mode="simcse", projection=False, negatives="moco", queue_size=5, **STILL)
    assert logged(trainer) == pytest.approx([first.item(), second.item()], rel=1e-5)
    before = trainer.step.queue.keys.ids.clone()
    assert trainer.predict(rows).predictions.shape == (16, 32)
    assert torch.equal(trainer.step.queue.keys.ids, before)


def test_the_momentum_encoder_moves_once_a_step_and_not_on_overflow():
    model = tiny.model()
    expected = [parameter.detach().clone() for parameter in model.parameters()]

    class Follow(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            expected[:] = [
                0.7 * key + 0.3 * query.detach() for key, query in zip(expected, model.parameters(), strict=True)
            ]

    settings = {"negatives": "moco", "momentum": 0.7, "gradient_accumulation_steps": 2, "queue_size": 999}
    trainer = tiny.trainer("out", model, tiny.dataset(32), extra={"callbacks": [Follow()]}, **settings)
    trainer.train()
    keys = list(trainer.step.key_encoder.parameters())
    tiny.assert_same(keys, expected, 1e-6)
    assert all(key.grad is None for key in keys) and len(trainer.step.queue.keys.ids) == 32

    trainer.step.accelerator = SimpleNamespace(scaler=SimpleNamespace(get_scale=iter([1024, 512]).__next__))
    callback = _AfterUpdate(trainer.step)
    callback.on_pre_optimizer_step()
    callback.on_optimizer_step(optimizer=trainer.optimizer)
    tiny.assert_same(keys, expected, 1e-6)


@pytest.mark.parametrize("family", ["bert", "modernbert"])
def test_two_views_differ_even_with_no_dropout(family):
    model, views = tiny.model(family), []
    model.base_model.embeddings.register_forward_hook(lambda *call: views.append(call[2][0]))
    tiny.trainer("out", model, tiny.dataset(1, family=family), mode="simcse", max_steps=1).train()
    assert not torch.allclose(*views[0].chunk(2))
    assert not any(part.p for part in model.modules() if isinstance(part, torch.nn.Dropout))


def test_views_give_a_positive_to_a_class_of_one_row():
    rows = tiny.dataset(8, classes=8)
    assert logged(tiny.trainer("out", tiny.model(), rows, **STILL)) == [0]
    assert logged(tiny.trainer("out", tiny.model(), rows, augment="mask", **STILL))[0] > 0


@pytest.mark.parametrize("augment", ["delete", "repeat", "mask", lambda text: text + " please", "string:capwords"])
def test_edits_keep_a_pair_a_pair_within_the_limit(augment):
    tokenizer, texts = tiny.tokenizer(), tiny.demo().text.tolist()
    batch = dict(tokenizer(texts[:20], texts[20:40], padding=True, return_tensors="pt"))
    torch.manual_seed(0)
    limit = batch["input_ids"].shape[1]
    view = edited(batch, make_edit(augment, tokenizer), tokenizer, limit)
    ids = view["input_ids"]
    assert (ids[:, 0] == 0).all() and ((ids == 2).sum(1) == 2).all() and ids.shape[1] <= limit
    assert torch.equal(view["token_type_ids"], ((ids == 2).cumsum(1) - (ids == 2).long() == 1).long())
    growth = (view["attention_mask"].sum() - batch["attention_mask"].sum()).sign()
    assert growth == {"delete": -1, "mask": 0, "string:capwords": 0}.get(augment, 1)
    assert (ids == tokenizer.mask_token_id).any() == (augment == "mask")


def test_text_ids_ignore_padding_and_tell_texts_apart():
    texts = [*tiny.demo().text, "a b", "b a"]
    left, right = (
        text_ids(dict(tiny.tokenizer()(texts, padding=True, padding_side=side, return_tensors="pt")))
        for side in ("left", "right")
    )
    assert torch.equal(left, right) and len(set(left.tolist())) == len(texts) and (left >= 0).all()


@pytest.mark.parametrize(
    "settings", [{"gradient_accumulation_steps": 2}, {"negatives": "moco"}, {"loss": "triplet", "negatives": "bank"}]
)
def test_gradient_cache_equals_the_whole_batch(settings):
    expected = tiny.step_gradients("out", tiny.model(), tiny.dataset(), **settings)
    tiny.assert_same(tiny.step_gradients("out", tiny.model(), tiny.dataset(), chunk_size=3, **settings), expected)


def test_gradient_cache_replays_dropout(monkeypatch):
    settings = {"mode": "simcse", "chunk_size": 5}
    cached = tiny.step_gradients("out", tiny.model(dropout=0.3), tiny.dataset(), **settings)
    monkeypatch.setattr(
        gradcache, "cached_loss", lambda encode, parts, loss_of, *_: loss_of(joined(map(encode, parts)))
    )
    tiny.assert_same(cached, tiny.step_gradients("out", tiny.model(dropout=0.3), tiny.dataset(), **settings))


def test_two_processes_equal_one_on_the_joined_batch(encoder):
    script = Path(__file__).with_name("two_processes.py")
    launch = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
    ]
    done = subprocess.run([*launch, script, encoder], capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr[-4000:]
    first, second = (torch.load(f"rank{rank}.pt") for rank in (0, 1))
    for name, (roles, settings) in CASES.items():
        expected = tiny.step_gradients("out", tiny.model(), tiny.dataset(32, roles=roles), **settings)
        tiny.assert_same(first[name], expected)
        tiny.assert_same(second[name], expected)
    tiny.assert_same(first["queue"], second["queue"], tolerance=0)
    tiny.assert_same(first["resumed"], first["unbroken"], tolerance=0)
    tiny.assert_same(first["unbroken"], second["unbroken"], tolerance=0)
    batch = dict(tiny.tokenizer().pad({"input_ids": list(tiny.dataset(13)["input_ids"])}, return_tensors="pt"))
    tiny.assert_same([first["predictions"]], [features(tiny.model(), batch).logits.detach()])
    assert [path.name for path in Path("runs").iterdir()] == ["demo-1"] and Path("runs/demo-1/metrics.json").exists()
