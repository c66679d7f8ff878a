"""From options to a run folder, and what stock tools make of it."""

import gc
import json
import shutil
import socket
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
import transformers
import yaml
from safetensors.torch import load_file
from scipy.stats import spearmanr
from sentence_transformers import SentenceTransformer
from sklearn.linear_model import Ridge
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import cross_val_predict
from sklearn.preprocessing import normalize

from scl_finetune import Predictor, SCLError, finetune
from scl_finetune.data.corpus import load_corpus
from scl_finetune.options import Options
from scl_finetune.training import recipe
from scl_finetune.training.head import separation
from scl_finetune.training.job import prepare

DEMO = tiny.demo()
TEXTS = DEMO.text.tolist()
LEARNING = {"max_steps": 60, "learning_rate": 3e-3, "freeze_embeddings": False}


def weights(run):
    return load_file(run.path / "model.safetensors")


def stock_probabilities(path, inputs, labels, **settings):
    classify = transformers.pipeline("text-classification", str(path), top_k=None, truncation=True, **settings)
    return np.array(
        [[{each["label"]: each["score"] for each in row}[str(label)] for label in labels] for row in classify(inputs)]
    )


def test_pipeline_without_this_package_gives_the_recorded_accuracy(run):
    held = DEMO.loc[load_corpus(Options(task="demo")).splits["validation"].texts.index]
    moved = shutil.copytree(run.path, "moved")
    script = """
import json, sys
sys.modules["scl_finetune"] = None
import transformers
_, info = transformers.AutoModelForSequenceClassification.from_pretrained("moved", output_loading_info=True)
assert not any(info.values()), info
print(json.dumps(transformers.pipeline("text-classification", "moved")(json.load(sys.stdin))))
"""
    done = subprocess.run(
        [sys.executable, "-c", script], input=json.dumps(list(held.text)), capture_output=True, text=True, check=True
    )
    stock, ours = pd.DataFrame(json.loads(done.stdout)), Predictor(moved).predict(held)
    assert list(stock.label) == list(ours.prediction)
    np.testing.assert_allclose(stock.score, ours.confidence, atol=1e-4)
    assert np.mean(stock.label.to_numpy() == held.label) == run.metrics["validation"]["accuracy"] > 1 / 8
    assert json.loads(Path("moved/metrics.json").read_text()) == run.metrics


@pytest.mark.parametrize("family", tiny.PACKED + tiny.PADDED)
@pytest.mark.parametrize("pairs", [False, True])
def test_every_family_saves_what_stock_loaders_read(train, family, pairs):
    table = tiny.demo(3, 6)
    table = table.assign(pair=TEXTS[:18]) if pairs else table
    run = train(
        train=table,
        model=tiny.save("base", family),
        max_length=20,
        head="centres",
        **{} if pairs else {"pooling": "mean"},
    )
    predictor = run.predictor()
    inputs = [{"text": row.text, "text_pair": row.pair} for row in table.itertuples()] if pairs else list(table.text)
    expected = stock_probabilities(run.path, inputs, predictor.classes.values)
    np.testing.assert_allclose(predictor.predict_proba(table), expected, atol=1e-3)
    if not pairs:
        np.testing.assert_allclose(predictor.embed(table), SentenceTransformer(str(run.path)).encode(inputs), atol=1e-5)


def test_the_averaging_layer_gives_the_mean_and_is_not_stacked(train, encoder):
    first = train(pooling="mean", learning_rate=1e-12)
    batch = tiny.tokenizer()(TEXTS[:1], return_tensors="pt")
    mean = transformers.AutoModel.from_pretrained(encoder)(**batch)[0].mean(1)
    assert torch.cosine_similarity(mean - mean.mean(), torch.from_numpy(first.predictor().embed(TEXTS[:1]))) > 0.9999
    again = train(model=first.path, train=tiny.demo(3))
    assert again.options.pooling == "mean" and again.predictor().model.config.num_hidden_layers == 3


def test_a_models_own_head_is_matched_by_name(train):
    model = tiny.model(labels=3)
    model.config.id2label = dict(enumerate(["cancellation", "account_access", "billing"]))
    model.save_pretrained("headed")
    tiny.tokenizer().save_pretrained("headed")
    run = train(model="headed", train=tiny.demo(3, 5), recipe="paper", learning_rate=1e-12)
    # Calibration scales the head.
    assert torch.cosine_similarity(weights(run)["classifier.weight"], model.classifier.weight[[1, 2, 0]]).min() > 0.999


def test_run_yaml_gives_the_same_run_whatever_ran_between(train):
    first = train(loss="triplet", negatives="bank", set={"warmup_steps": "0.5", "lr_scheduler_type": "cosine"})
    other = train(seed=1, loss="triplet", negatives="bank")
    again = finetune(config=first.path / "run.yaml")
    tiny.assert_same(weights(again), weights(first), tolerance=0)
    assert not torch.equal(weights(other)["classifier.weight"], weights(first)["classifier.weight"])
    changed = finetune(config=first.path / "run.yaml", loss="supcon", epochs=0.2, scl_lambda=0.5)
    recorded = yaml.safe_load((changed.path / "run.yaml").read_text())
    assert (recorded["format_version"], recorded["lambda"], changed.metrics["train"]["steps"]) == (1, 0.5, 2)


def test_the_paper_recipe_and_explicit_flags(train):
    options = train(recipe="paper", temperature=0.7).options
    chosen = (
        options.pooling,
        options.head,
        options.sampler,
        options.batch_size,
        options.reduction,
        options.learning_rate,
    )
    assert chosen == ("cls", "random", "random", 16, "sum", 1e-5) and (options.scl_lambda, options.temperature) == (
        0.9,
        0.7,
    )


@pytest.mark.parametrize("path", sorted((tiny.ROOT / "configs").glob("*.yaml")), ids=lambda path: path.stem)
def test_every_config_trains(train, path):
    triplets = {"anchor": TEXTS[:20], "positive": TEXTS[20:40], "negative": TEXTS[40:60]}
    run = train(config=path, train=triplets if "simcse-supervised" in path.stem else DEMO, max_steps=2)
    assert run.metrics["train"]["steps"] == 2


def test_at_lambda_one_the_head_is_fitted_afterwards(train):
    run = train(train=tiny.demo(4, 10), scl_lambda=1, head="random", **LEARNING)
    assert run.predictor().evaluate(tiny.demo(4, 10))["accuracy"] > 0.9


def test_a_half_precision_checkpoint_trains_in_float32(train):
    tiny.model().base_model.bfloat16().save_pretrained("half")
    tiny.tokenizer().save_pretrained("half")
    assert {weight.dtype for weight in weights(train(model="half")).values()} == {torch.float32}


def test_lora_is_merged_and_moves_only_linear_layers(train, encoder):
    merged, base = weights(train(lora=True, lora_rank=2)), load_file(encoder / "model.safetensors")
    assert not any("lora" in name for name in merged)
    change = (
        merged["bert.encoder.layer.0.attention.self.query.weight"] - base["encoder.layer.0.attention.self.query.weight"]
    )
    assert torch.linalg.matrix_rank(change, atol=1e-6) == 2
    assert torch.equal(merged["bert.embeddings.LayerNorm.weight"], base["embeddings.LayerNorm.weight"])
    assert not merged["bert.encoder.layer.2.attention.self.query.weight"].any()


def test_simcse_gives_an_encoder_for_sentence_transformers_and_for_a_later_run(train):
    Path("texts.txt").write_text("\n".join(TEXTS))
    pairs = pd.DataFrame({"sentence1": TEXTS[:30], "sentence2": TEXTS[30:60], "score": np.arange(30) % 6})
    run = train(train="texts.txt", validation=pairs, mode="simcse", max_steps=8, report=True)
    first, second = (
        SentenceTransformer(str(run.path)).encode(list(pairs[name])) for name in ("sentence1", "sentence2")
    )
    scores = run.metrics["validation"]
    assert scores["spearman"] == pytest.approx(spearmanr((first * second).sum(1), pairs.score).statistic, abs=0.01)
    assert scores["alignment"] == pytest.approx(((first - second) ** 2).sum(1)[pairs.score >= 4].mean(), abs=1e-5)
    distances = torch.pdist(torch.from_numpy(np.concatenate([first, second])))
    assert scores["uniformity"] == pytest.approx((-2 * distances**2).exp().mean().log().item(), abs=1e-5)
    assert not any("projection" in name or "classifier" in name for name in weights(run))
    with pytest.raises(SCLError, match="embed"):
        run.predictor().predict(TEXTS)
    assert run.predictor().evaluate(pairs) == pytest.approx(scores)
    assert train(model=run.path).metrics["validation"]["rows"] == 64


def test_multi_label_learns_and_keeps_its_thresholds(train):
    words = ["refund", "parcel", "password"]
    picks = np.random.default_rng(0).random((300, 3)) < 0.4
    labels = [[word for word, on in zip(words, row, strict=True) if on] for row in picks]
    table = pd.DataFrame(
        {"text": [" ".join([TEXTS[at].split()[0], *own, str(at)]) for at, own in enumerate(labels)], "labels": labels}
    )
    run = train(train=table[:250], test=table[250:], report=True, **LEARNING | {"max_steps": 150})
    predictor = run.predictor()
    assert run.metrics["test"]["macro_f1"] > 0.9 and predictor.evaluate(table[250:]) == run.metrics["test"]
    probabilities = stock_probabilities(run.path, list(table.text[:20]), sorted(words))
    expected = [list(np.array(sorted(words))[row]) for row in probabilities >= predictor.manifest.arrays["thresholds"]]
    assert list(predictor.predict(table[:20]).prediction) == expected


def test_the_rare_class_is_found_at_99_to_1(train):
    random = np.random.default_rng(0)
    words = " ".join(tiny.demo(1).text).lower().split()
    table = pd.DataFrame({"text": [" ".join(random.choice(words, 5)) for _ in range(2000)], "label": "usual"})
    table.loc[::100, "label"] = "rare"
    table.loc[::100, "text"] += " broken parcel"
    run = train(train=table[:1500], test=table[1500:], **LEARNING)
    assert run.options.class_weights == "rare"
    assert run.metrics["test"]["majority_baseline"] == 0.99 and run.metrics["test"]["macro_f1"] > 0.85


def test_test_rows_choose_nothing(train):
    runs = [
        train(test=rows, best_metric="macro_f1", max_steps=8)
        for rows in (DEMO[:50], DEMO[50:99].assign(label="refund"))
    ]
    tiny.assert_same(*map(weights, runs), tolerance=0)
    assert runs[0].metrics["train"]["best_step"] in (2, 4, 6, 8)


def test_the_summary_tells_of_copies_truncation_and_language(train, caplog):
    train(train=DEMO, validation=DEMO[DEMO.label == "refund"], max_length=4)
    assert all(
        part in caplog.text
        for part in ("40 of 40 texts are also in train", "100.0% truncated", "no rows of 'account_access'")
    )
    assert "multilingual" not in caplog.text
    train(train={"text": ["很好吃", "太慢了", "不错的", "很难吃"], "label": [1, 0, 1, 0]})
    assert "multilingual" in caplog.text


def test_max_length_is_checked_against_the_real_limit(train):
    roberta = tiny.save("roberta", "roberta")
    with pytest.raises(SCLError, match="to 128 for this model"):
        train(model=roberta, max_length=129)
    assert len(train(model=roberta, max_length=128).predictor().predict([" ".join(TEXTS)])) == 1


def test_local_runs_open_no_connection_and_leave_no_model_behind(train, monkeypatch):
    def live_models():
        gc.collect()
        return sum(type(each).__name__ == "BertForSequenceClassification" for each in gc.get_objects())

    attempts = []
    monkeypatch.setattr(socket.socket, "connect", lambda _, address: attempts.append(address))
    before = live_models()
    for _ in range(3):
        train(negatives="moco").predictor().predict(["hello"])
    assert not attempts and live_models() <= before


def test_crop_shortens_training_texts_and_not_the_saved_model():
    given = {"task": "demo", "model": str(tiny.save("base")), "mode": "simcse", "crop": 6}
    job = prepare(load_corpus(Options(**given)), given)
    assert (job.rows.tokens.lengths.max(), job.manifest.max_length) == (6, 130)


@pytest.mark.parametrize(("names", "used"), [("true", 3), ("swapped", 0), ("numbered", 0)])
def test_label_names_are_examples_only_where_the_rows_bear_them_out(encoder, names, used):
    words = ["refund", "parcel", "password"]
    labels = {"true": words, "swapped": words[1:] + words[:1], "numbered": ["cat_1", "cat_2", "cat_17"]}[names]
    rows = [(f"{words[at % 3]} {words[at % 3]} {at}", labels[at % 3]) for at in range(24)]
    given = {"train": rows, "model": str(encoder)}
    job = prepare(load_corpus(Options(**given)), given)
    assert len(set(job.rows.labels[24:])) == used
    descriptions = {label: f"{word} {word}" for label, word in zip(labels, words, strict=True)}
    described = prepare(job.corpus, given | {"label_descriptions": descriptions})
    assert len(described.rows) == len(job.rows) + 3


def choices_for(rows, given=None, **changes):
    """Of a sentence encoder like MiniLM, on four classes."""
    shape = recipe.Shape(rows, np.full(4, rows // 4), 0, False, False, "mean", True, 384, 6, 0.3)
    shape, given = replace(shape, **changes), given or {}
    chosen = recipe.for_model(shape, Options(**given))
    return Options(**chosen | recipe.for_schedule(shape, Options(**chosen | given), given, 1) | given)


def test_the_recipe_has_no_cliff():
    by_rows = pd.DataFrame([vars(choices_for(int(rows))) for rows in np.geomspace(8, 1e6, 400)])
    by_rows["seen"] = by_rows.max_steps * by_rows.batch_size
    always = by_rows[["seen", "learning_rate", "scl_lambda", "head_learning_rate"]]
    assert np.log(always).diff().abs().max(axis=None) < np.log(1.2)
    phased_in = by_rows[["embedding_learning_rate", "decay_to_start", "shared_gradient"]].fillna(0)
    assert (phased_in.diff().abs().max() < 0.2 * phased_in.max()).all()


@pytest.mark.parametrize(
    ("rows", "changes", "given", "learns_words"),
    [
        (32, {}, {}, False),
        (256, {}, {}, True),
        (256, {}, {"learning_rate": 3e-3, "max_steps": 2}, True),
        (1024, {}, {}, False),
        (256, {"own_pooling": None}, {}, False),
        (256, {"vocabulary": 250_000}, {}, False),
        (256, {}, {"lora": True}, False),
        (256, {}, {"freeze_embeddings": True}, False),
    ],
)
def test_word_embeddings_train_only_beside_decay_to_the_start(rows, changes, given, learns_words):
    chosen = choices_for(rows, given, **changes)
    assert chosen.freeze_embeddings != learns_words
    assert (chosen.embedding_learning_rate or 0) == pytest.approx(10 * chosen.learning_rate * learns_words)
    assert chosen.decay_to_start * chosen.learning_rate == pytest.approx(0.05 * learns_words, abs=0.01 * learns_words)


@pytest.mark.parametrize(
    ("rows", "changes", "given", "factor"),
    [
        (32, {}, {}, 7),
        (128, {}, {}, 1),
        (400, {"class_sizes": np.full(80, 5)}, {}, 1),
        (2000, {}, {}, 1),
        (6000, {}, {}, 0),
        (6000, {}, {"dropout": True}, 1),
        (6000, {}, {"epochs": 10, "dropout": False}, 1),
        (32, {"own_pooling": None}, {}, 1),
        (32, {"pairs": True}, {}, 1),
        (32, {}, {"recipe": "paper"}, 1),
    ],
)
def test_the_shared_gradient_is_raised_on_few_rows_and_dropped_in_a_short_run_on_many(rows, changes, given, factor):
    assert choices_for(rows, given, **changes).shared_gradient == factor


def test_a_rate_for_the_word_embeddings_unfreezes_them():
    assert not choices_for(32, {"embedding_learning_rate": 1e-3}).freeze_embeddings


@pytest.mark.parametrize(
    ("rows", "changes", "given", "epochs", "dropout"),
    [
        (1000, {}, {}, 4.4, True),
        (2000, {}, {}, 2.8, True),
        (6000, {}, {}, 1.5, False),
        (100_000, {}, {}, 1, False),
        (6000, {}, {"views": 2}, 1.5, True),
        (6000, {}, {"max_steps": 1875}, 10, True),
        (6000, {}, {"max_steps": 282}, 1.5, False),
        (1000, {}, {"max_steps": 47}, 1.5, True),
        (6000, {"own_pooling": None}, {}, 2.2, True),
        (6000, {"pairs": True}, {}, 2.2, True),
        (6000, {"multi_label": True}, {}, 2.2, True),
    ],
)
def test_a_sentence_encoder_trains_briefly_on_plenty_of_rows(rows, changes, given, epochs, dropout):
    chosen = choices_for(rows, given, **changes)
    assert chosen.max_steps * chosen.batch_size / rows == pytest.approx(epochs, abs=0.06)
    assert chosen.dropout == dropout


def test_many_classes_lower_lambda_gradually_and_switch_dropout_off():
    def shape(classes):
        return recipe.Shape(900, np.full(classes, 900 // classes), 0, False, False, "mean", True, 384, 6, 0.3)

    weights = [recipe.for_schedule(shape(classes), Options(), {}, 1)["scl_lambda"] for classes in range(2, 200)]
    assert abs(np.diff(weights)).max() < 0.05 and (weights[0], weights[-1]) == (0.9, 0.3)
    cases = [(6, Options()), (77, Options()), (77, Options(views=2))]
    assert [recipe.for_model(shape(classes), options)["dropout"] for classes, options in cases] == [True, False, True]


def test_no_dropout_trains_as_a_model_without_any_and_keeps_the_config(train, encoder):
    plain = shutil.copytree(encoder, Path("plain"))
    config = json.loads((plain / "config.json").read_text())
    rates = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    (plain / "config.json").write_text(json.dumps(config | rates))
    without = train(dropout=False, learning_rate=1e-2)
    tiny.assert_same(weights(without), weights(train(model=plain, dropout=True, learning_rate=1e-2)), tolerance=0)
    assert not without.options.dropout and without.predictor().model.config.hidden_dropout_prob == 0.1
    with pytest.raises(SCLError, match="views would be equal"):
        train(views=2, dropout=False)


def test_a_run_with_no_validation_rows_is_reproduced_with_its_confidence(train):
    tiny.demo(3, 12).to_csv("few.csv", index=False)
    first = train(train="few.csv", max_steps=8)
    tiny.assert_same(weights(finetune(config=first.path / "run.yaml")), weights(first), tolerance=0)


@pytest.mark.parametrize("kind", ["none", "balanced"])
def test_on_few_rows_the_final_head_leans_away_from_a_large_class(train, kind):
    table = pd.concat([tiny.demo(1, 17), tiny.demo(2, 2)[lambda rows: rows.label == "billing"]])
    large, *others = weights(train(train=table, class_weights=kind))["classifier.bias"].tolist()
    assert others == pytest.approx([others[0]] * len(others)) and large < others[0]


@pytest.mark.parametrize(
    ("sizes", "odds"),
    [
        ([8, 8, 8], [1, 1, 1]),
        ([40, 10], [1, 8]),
        ([40, 10, 0], [1, 8, 0]),
        ([40, 20, 10], [1, 2, 4]),
        ([299, 1], [30**1.5, 299**1.5]),
        ([924, 100], [1, 1]),
        ([9000, 1000, 0], [9, 1, 0]),
    ],
)
def test_the_final_prior_turns_from_small_classes_to_large_as_rows_grow(sizes, odds):
    sizes = np.array(sizes)
    assert recipe.final_prior(sizes, sizes / sizes.sum(), separation=1) == pytest.approx(np.array(odds) / sum(odds))


@pytest.mark.parametrize("options", [{}, {"scl_lambda": 1, "head": "random", "label_examples": False}])
def test_where_rows_teach_nothing_the_final_head_has_the_classes_shares(train, options):
    random = np.random.default_rng(0)
    words = " ".join(tiny.demo(3, 120).text).split()
    texts = [" ".join(row) for row in random.choice(words, (360, 6))]
    run = train(train=pd.DataFrame({"text": texts, "label": ["a"] * 240 + ["b"] * 120}), max_steps=2, **options)
    large, small = weights(run)["classifier.bias"].tolist()
    assert large > small
    sizes = np.array([240, 120])
    assert recipe.final_prior(sizes, sizes / 360, separation=0.5) == pytest.approx([2 / 3, 1 / 3])


def test_separation_is_the_auc_of_a_ridge_refitted_without_each_row():
    random = np.random.default_rng(0)
    labels = np.repeat([0, 1, 3], [20, 10, 5])
    embeddings = random.normal(size=(35, 8)) + random.normal(size=(4, 8))[labels] / 2
    inputs, wanted = normalize(normalize(embeddings) - normalize(embeddings).mean(0)), np.eye(4)[labels]
    scores = cross_val_predict(Ridge(fit_intercept=False), inputs, wanted - wanted.mean(0), cv=35)
    expected = roc_auc_score(wanted[:, [0, 1, 3]], scores[:, [0, 1, 3]], average="weighted")
    assert separation(torch.from_numpy(embeddings), labels) == pytest.approx(expected)
