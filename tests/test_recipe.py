"""What the recipe chooses, and the head that it sets."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
from sklearn.linear_model import Ridge
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import cross_val_predict
from sklearn.preprocessing import normalize

from scl_finetune.data.corpus import load_corpus
from scl_finetune.options import Options
from scl_finetune.training import recipe
from scl_finetune.training.head import separation
from scl_finetune.training.job import prepare
from scl_finetune.training.label_examples import name_examples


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


@pytest.mark.parametrize(
    ("names", "used"),
    [
        (["LOC", "NUM", "card"], 0),
        (["loc", "Num", "card"], 0),
        (["LOC", "card", "my"], 3),
        (["location", "numeral", "zebra"], 3),
        (["好评", "差评", "中评"], 3),
    ],
)
def test_names_that_are_mostly_short_codes_give_no_examples(names, used):
    classes = load_corpus(Options(train=[(f"text {at}", names[at % 3]) for at in range(12)])).classes
    assert len({number for number, _ in name_examples(classes, tiny.tokenizer())}) == used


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
    phased_in = by_rows[["embedding_learning_rate", "decay_to_start"]].fillna(0)
    assert (phased_in.diff().abs().max() < 0.2 * phased_in.max()).all()
    # Dropout is on or off, and the shared gradient goes off with it: the one switch on the way.
    assert by_rows.dropout.is_monotonic_decreasing
    assert by_rows.shared_gradient.gt(0).equals(by_rows.dropout)
    assert np.log(by_rows.shared_gradient[by_rows.dropout]).diff().abs().max() < np.log(1.2)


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


@pytest.mark.parametrize("kind", ["none", "balanced"])
def test_on_few_rows_the_final_head_leans_away_from_a_large_class(train, kind):
    table = pd.concat([tiny.demo(1, 17), tiny.demo(2, 2)[lambda rows: rows.label == "billing"]])
    large, *others = tiny.weights(train(train=table, class_weights=kind))["classifier.bias"].tolist()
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
    large, small = tiny.weights(run)["classifier.bias"].tolist()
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
