"""Columns, labels and splits."""

from itertools import pairwise
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st

from scl_finetune import SCLError
from scl_finetune.data import splits
from scl_finetune.data.corpus import load_corpus
from scl_finetune.data.tokenize import tokenize
from scl_finetune.options import Options

DEMO = tiny.demo()
TEXTS = DEMO.text.tolist()


def corpus(train, **options):
    return load_corpus(Options(train=train, **options))


def labelled(labels):
    return pd.DataFrame({"text": TEXTS[: len(labels)], "label": pd.Series(labels, dtype=object)})


def test_columns_are_inferred_by_name_or_by_content():
    table = pd.DataFrame({"Ticket": range(320), "What they wrote": TEXTS, "Queue": DEMO.label})
    assert str(corpus(table).columns) == "text = What they wrote, label = Queue"
    assert str(corpus(DEMO.set_axis([" TEXT", "Category"], axis=1)).columns) == "text =  TEXT, label = Category"
    assert corpus(DEMO.assign(hypothesis=TEXTS[::-1]).rename(columns={"text": "premise"})).columns.pair == "hypothesis"


def test_a_short_subject_joins_the_text_unless_it_is_the_label_or_the_text_is_named():
    table = pd.DataFrame({"Subject": "Help", "Body": ["", *TEXTS[1:]], "Category": DEMO.label})
    assert corpus(table, validation_share=0).train.texts["text"][:2].tolist() == ["Help", f"Help {TEXTS[1]}"]
    assert corpus(table, text_column=["body"]).columns.text == ["Body"]
    assert corpus(pd.DataFrame({"subject": DEMO.label, "body": TEXTS})).columns.text == ["body"]


def test_two_likely_texts_are_asked_about_and_can_be_joined():
    table = pd.DataFrame({"subject": TEXTS, "body": TEXTS[::-1], "label": DEMO.label})
    with pytest.raises(SCLError, match=r"(?s)could be 'subject', 'body'.*--text-column.*label: "):
        corpus(table)
    joined = corpus(table, text_column=["Subject", "body"], validation_share=0)
    assert joined.train.texts["text"][0] == f"{TEXTS[0]} {TEXTS[-1]}"


@pytest.mark.parametrize(
    ("labels", "values"),
    [
        (["Bug", "bug ", "Bug", " FEATURE", "feature", "feature"], ["Bug", "feature"]),
        (["1", "1.0", "1", "01", "10", "2"], ["01", "1", "2", "10"]),
        ([True, False, True], [False, True]),
        ([5.0, 1.0, 20, -1], [-1, 1, 5, 20]),
    ],
)
def test_classes_keep_the_users_values(labels, values):
    found = corpus(labelled(labels))
    assert [(type(value), value) for value in found.classes.values] == [(type(value), value) for value in values]
    assert any("merged" in note for note in found.notes) == isinstance(labels[0], str)


def test_exact_labels_stay_apart():
    assert corpus(labelled(["a", "A", "a"]), exact_labels=True).classes.values == ["A", "a"]


def test_splits_are_aligned_by_name_and_hidden_labels_are_not_scored():
    def rows(names, labels):
        features = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=names))
        return datasets.Dataset.from_dict({"text": TEXTS[: len(labels)], "label": labels}, features)

    found = corpus(
        rows(["pos", "neg"], [0, 1]), validation=rows(["neg", "pos"], [0, 0, 1]), test=rows(["a", "b"], [-1, -1])
    )
    assert found.classes.values == ["pos", "neg"] and found.splits["validation"].labels.tolist() == [1, 1, 0]
    assert "test" not in found.splits and "test" not in corpus(labelled([0, 1]), test=labelled([-1, -1])).splits


def test_dropped_rows_and_unseen_labels_are_reported():
    table = labelled(["a", "b", None, " ", "a", "b"]).assign(text=[*TEXTS[:4], "  ", None])
    found = corpus(table, test=labelled(["a", "c"]))
    assert len(found.train) == 2 and found.splits["test"].labels.tolist() == [0, -1]
    assert [note.split("with ")[-1] for note in found.notes[:2]] == [
        "no text",
        "no label",
    ] and "'c' never" in found.notes[2]


def test_multi_label_cells():
    expected = [[1, 1, 0], [0, 1, 0], [0, 0, 0], [1, 0, 1]]
    assert corpus(labelled([["a", "b"], ["b"], [], ["c", "A"]])).train.labels.tolist() == expected
    assert corpus(labelled(["a; b", "['b']", "[]", "c|a"]), multi_label=True).train.labels.tolist() == expected


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        (labelled(["a"] * 5), {}, "only one class"),
        (labelled([f"T-{at}" for at in range(30)]), {}, "looks like an id"),
        (labelled([at % 20 / 7 for at in range(99)]), {}, "looks like a score"),
        (DEMO, {"label_column": "lable"}, "Did you mean 'label'"),
        (DEMO[["text"]], {}, "--mode simcse"),
        (DEMO, {"text_column": ["text"], "label_column": "Text"}, "two roles"),
        (DEMO, {"test": labelled([0, 1])}, "Spell them the same"),
        (DEMO, {"mode": "simcse", "validation": DEMO}, "sentence1"),
        (DEMO.assign(pair=TEXTS[::-1]), {"mode": "simcse"}, "every pair as alike"),
        (pd.DataFrame({"text": ["x" * (10 * 2**20 + 1), "y"], "label": [0, 1]}), {}, "row 1: the text is over 10 MB"),
        (pd.DataFrame({"text": "x", "label": np.arange(200_002) // 2}), {}, "limit is 100,000"),
    ],
)
def test_unusable_data_is_refused(table, options, message):
    with pytest.raises(SCLError, match=message):
        corpus(table, **options)


def test_a_sorted_file_splits_by_class_and_a_small_one_not_at_all():
    found = corpus(pd.concat([DEMO.sort_values("label"), labelled(["lonely"]).assign(text="one of a kind")]))
    assert np.bincount(found.splits["validation"].labels, minlength=9).tolist() == [8, 8, 8, 8, 8, 0, 8, 8, 8]
    assert list(corpus(tiny.demo(rows=19)).splits) == ["train"]


def test_more_rows_never_cost_more_than_a_tenth_of_the_training_rows():
    kept = [rows * (1 - splits.default_share(rows, 4)) for rows in range(8, 30_000, 4)]
    assert all(later > 0.9 * earlier for earlier, later in pairwise(kept))


def test_shots_are_seeded_and_the_rest_validates():
    first, again, other = (corpus(DEMO, shots=3, seed=seed) for seed in (1, 1, 2))
    assert first.sizes.tolist() == [3] * 8 and first.fingerprint() == again.fingerprint() != other.fingerprint()
    assert not set(first.train.texts["text"]) & set(first.splits["validation"].texts["text"])


@given(
    st.lists(st.tuples(st.integers(0, 40), st.integers(0, 4), st.integers(0, 30)), min_size=2, max_size=80),
    st.integers(0, 9),
)
def test_a_split_keeps_copies_groups_and_a_training_row_of_each_class(rows, seed):
    table = pd.DataFrame(rows, columns=["text", "label", "group"])
    texts = pd.DataFrame(
        {
            "text": [f"Text {n}".swapcase() if at % 2 else f"Text {n}" for at, n in enumerate(table.text)],
            "group": table.group.astype(str),
        }
    )
    unit, labels = splits.units(texts), table.label.to_numpy()
    held = splits.hold_out(labels, unit, 0.3, seed)
    assert set(labels[~held]) == set(labels)
    for side in (held, splits.folds(labels, unit, 3, seed)):
        assert all(table.assign(side=side).groupby(column).side.nunique().max() == 1 for column in ("text", "group"))


def test_the_group_column_reaches_the_split():
    found = corpus(DEMO.assign(customer=np.arange(320) // 5), group_column="customer")
    assert not set(found.train.texts.index // 5) & set(found.splits["validation"].texts.index // 5)


def test_a_changed_file_is_read_anew():
    prints = set()
    for text in ("one", "two"):
        Path("a.csv").write_text(f"text,label\n{text},a\nother,b\n")
        prints.add(corpus("a.csv").fingerprint())
    assert len(prints) == 2


def test_long_texts_are_tokenised_as_the_tokenizer_would():
    texts, tokenizer = [" ".join(TEXTS), " " * 900 + "late words", "x" * 900 + " end", "", "short"], tiny.tokenizer()
    expected = tokenizer(texts, truncation=True, max_length=16, padding=True)["input_ids"]
    assert tokenize(tokenizer, texts, 16).batch(range(5))["input_ids"].tolist() == expected
