import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
from scipy import stats

from scl_finetune import SCLError, audit, compare, finetune, sweep
from scl_finetune.data.corpus import Split
from scl_finetune.experiments import ledger
from scl_finetune.experiments.jury import SingleLabelJury
from scl_finetune.model.features import Features


@pytest.fixture
def runs(monkeypatch):
    """The options of each run that an experiment starts. It is interrupted at the run numbered `runs.stop`."""

    class Runs(list):
        stop = None

    started, fit = Runs(), ledger.fit

    def recorded(corpus, given):
        if len(started) == started.stop:
            started.stop = None
            raise KeyboardInterrupt
        started.append(given | {"rows": corpus.fingerprint(), "splits": list(corpus.splits)})
        return fit(corpus, given)

    monkeypatch.setattr(ledger, "fit", recorded)
    return started


def test_compare_pairs_its_runs_and_carries_on(encoder, runs):
    tiny.demo(rows=8).to_csv("few.csv", index=False)
    options, runs.stop = {"train": "few.csv", "model": encoder, "max_steps": 3, "seeds": 3}, 3
    with pytest.raises(KeyboardInterrupt):
        compare(**options)
    result = compare(**options)
    assert [run.get("scl_lambda") for run in runs] == [0, None] * 3
    assert all(ce | {"scl_lambda": 0} == scl | {"scl_lambda": 0} for ce, scl in zip(runs[::2], runs[1::2], strict=True))
    assert result.verdict == "no measurable difference" and (result.path / "compare.html").exists()
    tiny.demo(rows=9).to_csv("few.csv", index=False)
    compare(**options)
    assert len(runs) == 12


def test_compare_finds_a_real_difference_with_scipys_interval(command, encoder):
    Path("good.yaml").write_text("learning_rate: 3e-3")
    tiny.demo(3, 10).to_csv("rows.csv", index=False)
    words = [
        "--train",
        "rows.csv",
        "--test",
        "rows.csv",
        "--model",
        encoder,
        "--max-steps",
        30,
        "--recipe",
        "paper",
        "--lambda",
        0,
    ]
    _, out, _ = command(
        "compare", *words, "--a", "learning_rate=1e-9", "--b", "good.yaml", "--seeds", 3, "--output-dir", "out"
    )
    facts = json.loads(Path("out/compare.json").read_text())
    a, b = pd.DataFrame(facts["seeds"]).to_numpy()
    assert facts["interval"] == pytest.approx(stats.ttest_rel(b, a).confidence_interval())
    assert "Verdict: B: good.yaml is better" in out


def test_compare_names_what_the_recipe_chose_differently(encoder):
    options = {"train": tiny.demo(2, 40), "test": tiny.demo(2), "model": encoder, "max_steps": 2, "seeds": 2}
    for _ in ("run", "read back"):
        told = [line for line in compare("shots=4", "shots=8", **options).summary.splitlines() if "recipe" in line]
        assert any("--batch-size 8 for A and 16 for B" in line for line in told)
        assert not any("--shots" in line or "--temperature" in line for line in told)
    assert "--batch-size" not in compare("shots=4", "shots=8", batch_size=8, **options).summary
    assert "recipe" not in compare(**options).summary


def test_sweep_ignores_test_rows_and_its_best_config_runs(encoder, runs):
    grid = {"lambda": [0, 0.9], "set.warmup_steps": [0, 2]}
    options = {"task": "demo", "test": tiny.demo(), "model": encoder, "max_steps": 4, "learning_rate": 0.003}
    result = sweep(grid, **options)
    assert sweep(grid, **options).scores.equals(result.scores) and len(runs) == 4
    assert all(run["splits"] == ["train", "validation"] for run in runs)
    best = finetune(config=result.path / "best.yaml", report=False)
    assert best.metrics["validation"]["accuracy"] == result.scores.accuracy.max() == np.max(result.figure.data[0].z)
    with pytest.raises(SCLError, match="above 0"):
        sweep({"temperature": [0.1, 0]}, **options)
    assert len(runs) == 4


def test_audit_ranks_flipped_labels_first_and_finds_conflicts_and_twins(encoder):
    random, words = np.random.default_rng(0), {"a": "refund", "b": "parcel", "c": "password", "twin": "password"}
    labels = list(words) * 30
    table = pd.DataFrame(
        {"text": [f"{words[label]} {words[label]} {random.integers(9999)}" for label in labels], "label": labels}
    )
    table.loc[[0, 4, 8], "label"] = "b"
    table.loc[120], table.loc[121] = [table.text[1], "a"], ["", "a"]
    result = audit(
        train=table.assign(id=table.index), model=encoder, max_steps=20, learning_rate=1e-3, freeze_embeddings=False
    )
    top = result.rows.head(4).set_index("id")
    assert top.suggested_label.to_dict() == {0: "a", 4: "a", 8: "a", 120: "b"} and "refund" in top.neighbour_1[0]
    assert len(result.rows) == 122 and result.rows.id.iloc[-1] == 121 and sorted(result.conflicts.id) == [1, 120]
    assert result.merges[["label", "other_label"]].to_numpy().tolist() == [["c", "twin"]]


def test_audit_takes_pairs_with_several_labels(command, encoder):
    table = tiny.demo(3, 6).assign(pair="same", label=lambda rows: rows.label + ";all")
    table.to_csv("rows.csv", index=False)
    words = ["--train", "rows.csv", "--multi-label", "--model", encoder, "--max-steps", 2, "--output", "out.jsonl"]
    assert command("audit", *words)[0] == 0
    rows = pd.read_json("out.jsonl", lines=True)
    assert rows.suspicion.is_monotonic_decreasing and all("all" in labels for labels in rows.suggested_label)


def test_judges_do_not_learn_unsupported_labels_and_every_class_keeps_most_rows():
    # Two tight groups. Row 0 has the other group's label, and class 2's rows each sit among strangers.
    places, labels = np.repeat([0, 1], 100), np.repeat([0, 1], 100)
    labels[0], labels[[1, 2, 100]] = 1, 2
    outputs = Features(torch.eye(2)[places], torch.empty(200, 0))
    rows = Split(pd.DataFrame({"text": [f"text {at}" for at in range(200)]}), labels)
    teaches = SingleLabelJury(rows, np.arange(200), SimpleNamespace(features=lambda _: [outputs]), 0).fit_to_teach()
    assert np.flatnonzero(~teaches).tolist() == [0, 100]
