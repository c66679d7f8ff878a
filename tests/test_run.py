"""From options to a run folder, and what stock tools make of it."""

import gc
import json
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
import transformers
import yaml
from scipy.stats import spearmanr
from sentence_transformers import SentenceTransformer

from scl_finetune import Predictor, SCLError, finetune
from scl_finetune.data.corpus import load_corpus
from scl_finetune.options import Options
from scl_finetune.training.job import prepare

DEMO = tiny.demo()
TEXTS = DEMO.text.tolist()
LEARNING = {"max_steps": 60, "learning_rate": 3e-3, "freeze_embeddings": False}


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
    assert (
        torch.cosine_similarity(tiny.weights(run)["classifier.weight"], model.classifier.weight[[1, 2, 0]]).min()
        > 0.999
    )


def test_run_yaml_gives_the_same_run_whatever_ran_between(train):
    first = train(loss="triplet", negatives="bank", set={"warmup_steps": "0.5", "lr_scheduler_type": "cosine"})
    other = train(seed=1, loss="triplet", negatives="bank")
    again = finetune(config=first.path / "run.yaml")
    tiny.assert_same(tiny.weights(again), tiny.weights(first), tolerance=0)
    assert not torch.equal(tiny.weights(other)["classifier.weight"], tiny.weights(first)["classifier.weight"])
    changed = finetune(config=first.path / "run.yaml", loss="supcon", epochs=0.2, scl_lambda=0.5)
    recorded = yaml.safe_load((changed.path / "run.yaml").read_text())
    assert (recorded["format_version"], recorded["lambda"], changed.metrics["train"]["steps"]) == (1, 0.5, 2)


def test_an_option_taken_out_of_run_yaml_is_the_recipes_again(train):
    settings = yaml.safe_load((train(learning_rate=0.5).path / "run.yaml").read_text())
    del settings["learning_rate"]
    Path("edited.yaml").write_text(yaml.safe_dump(settings))
    assert finetune(config="edited.yaml").options.learning_rate == train().options.learning_rate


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
    assert {weight.dtype for weight in tiny.weights(train(model="half")).values()} == {torch.float32}


def test_lora_is_merged_and_moves_only_linear_layers(train, encoder):
    merged, base = tiny.weights(train(lora=True, lora_rank=2)), tiny.weights(encoder)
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
    assert not any("projection" in name or "classifier" in name for name in tiny.weights(run))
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
    tiny.assert_same(*map(tiny.weights, runs), tolerance=0)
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


def test_no_dropout_trains_as_a_model_without_any_and_keeps_the_config(train, encoder):
    plain = shutil.copytree(encoder, Path("plain"))
    config = json.loads((plain / "config.json").read_text())
    rates = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    (plain / "config.json").write_text(json.dumps(config | rates))
    without = train(dropout=False, learning_rate=1e-2)
    tiny.assert_same(
        tiny.weights(without), tiny.weights(train(model=plain, dropout=True, learning_rate=1e-2)), tolerance=0
    )
    assert not without.options.dropout and without.predictor().model.config.hidden_dropout_prob == 0.1
    with pytest.raises(SCLError, match="views would be equal"):
        train(views=2, dropout=False)


def test_a_run_with_no_validation_rows_is_reproduced_with_its_confidence(train):
    tiny.demo(3, 12).to_csv("few.csv", index=False)
    first = train(train="few.csv", max_steps=8)
    tiny.assert_same(tiny.weights(finetune(config=first.path / "run.yaml")), tiny.weights(first), tolerance=0)
