"""The default recipe beside SetFit on the same few rows, and what each of its parts is worth."""

import time
from itertools import product

import numpy as np
import pandas as pd
import peers
from common import BERT, MINILM, Results, arguments, load, scratch

from scl_finetune import finetune
from scl_finetune.data.corpus import load_corpus
from scl_finetune.experiments.compare import paired_interval
from scl_finetune.fitting import fit
from scl_finetune.training.job import prepare, settled

MPNET = "sentence-transformers/paraphrase-mpnet-base-v2"
# The recipe was chosen on spare training rows of the first four.
SUITE = {"sst2": 8, "emotion": 8, "trec": 8, "banking77": 5, "cr": 8, "sst5": 8, "ag_news": 8, "clinc150": 5}
SMALL = [task for task, shots in SUITE.items() if shots == 8]
PLAIN_CE = {
    "scl_lambda": 0,
    "head": "random",
    "label_examples": False,
    "pooling": "cls",
    "dropout": True,
    "freeze_embeddings": True,
    "head_learning_rate": 3e-3,
    "shared_gradient": 1,
}
# From 20 rows a class the default holds some out to validate on. SetFit trains on them all, as --shots does.
ALL_ROWS = {"validation_share": 0}
ABLATIONS = {
    "λ = 0": {"scl_lambda": 0},
    "no label names": {"label_examples": False},
    "[CLS] pooling": {"pooling": "cls"},
    "plain gradients": {"shared_gradient": 1},
    "no training": {"max_steps": 1, "learning_rate": 1e-12},
    "plain CE": PLAIN_CE,
}


def sample(data, task, shots, seed, test_rows=1000):
    train, test = (load(data, task, split).query("label != 'oos'") for split in ("train", "test"))
    return train.groupby("label").sample(shots, random_state=seed), test.sample(
        min(test_rows, len(test)), random_state=0
    )


def unbalanced(data, task, seed, train_rows=96, test_rows=1000):
    """Class sizes fall evenly to an eighth of the largest, in both splits. The seed says which class is the largest."""
    splits = [load(data, task, split).sample(frac=1, random_state=seed) for split in ("train", "test")]
    names = np.roll(sorted(set(splits[0].label)), seed)
    shares = pd.Series(np.geomspace(1, 1 / 8, len(names)), names)
    for rows, wanted in zip(splits, (train_rows, test_rows), strict=True):
        largest = min(wanted / shares.sum(), (rows.label.value_counts() / shares).min())
        yield rows[rows.groupby("label").cumcount() < rows.label.map((largest * shares).round())]


def ours(model, train, test, seed):
    """No flag but the data. The time covers loading, training, calibration, the report and saving."""
    start = time.perf_counter()
    run = finetune(train=train, model=model, seed=seed, output_dir=scratch())
    seconds, scores = time.perf_counter() - start, run.predictor().evaluate(test)
    return {name: scores[name] for name in ("accuracy", "macro_f1", "ece")} | {"seconds": seconds}


def changed(model, train, test, seed, changes):
    """Untimed, so nothing is saved."""
    given = {"train": train, "test": test, "model": model, "seed": seed} | changes
    return {"accuracy": fit(load_corpus(settled(given)), given).metrics["test"]["accuracy"]}


def names_used(train, seed, kind):
    """The share of classes whose name becomes a training example."""
    names = sorted(set(train.label))
    renamed = {
        "true": names,
        "misleading": np.roll(names, 1 + seed % (len(names) - 1)),
        "meaningless": [f"cat_{at}" for at in range(len(names))],
    }
    given = {"train": train.assign(label=train.label.map(dict(zip(names, renamed[kind], strict=True))))}
    job = prepare(load_corpus(settled(given)), given)
    return {"used": len(set(job.rows.labels[len(train) :])) / len(names)}


if __name__ == "__main__":
    options = arguments(__doc__, "suite", "64", "mpnet", "bert", "ablation", "names", "unbalanced").parse_args()
    results = Results(options.results, "few_shot")

    def measure(method, function, task, shots, seed, *more, model=MINILM, test_rows=1000):
        rows = sample(options.data, task, shots, seed, test_rows)
        results.measure(
            function, model, *rows, seed, *more, model=model, task=task, shots=shots, seed=seed, method=method
        )

    for seed in range(3):
        for task, shots in SUITE.items() if "suite" in options.parts else []:
            measure("ours", ours, task, shots, seed)
            if seed == 0 or task in SMALL:
                measure("setfit", peers.setfit, task, shots, seed)
        for method, changes in ABLATIONS.items() if "ablation" in options.parts and seed == 0 else []:
            for task, shots in SUITE.items():
                measure(method, changed, task, shots, seed, changes)
        for task in SMALL if "names" in options.parts else []:
            for kind in ("true", "misleading", "meaningless"):
                train = sample(options.data, task, 8, seed)[0]
                Results(options.results, "label_names").measure(
                    names_used, train, seed, kind, task=task, seed=seed, names=kind
                )
    # On sst2 the samples differ by more than the methods do.
    for task, seed in [*(("sst2", seed) for seed in range(10)), ("ag_news", 0)] if "64" in options.parts else []:
        measure("ours", changed, task, 64, seed, {})
        measure("ours, all rows", changed, task, 64, seed, ALL_ROWS)
        measure("plain CE, all rows", changed, task, 64, seed, PLAIN_CE | ALL_ROWS)
        measure("setfit", peers.setfit, task, 64, seed)
    for task in ("banking77", "clinc150") if "mpnet" in options.parts else []:
        measure("ours", changed, task, 5, 0, {}, model=MPNET, test_rows=5000)
    for task in SMALL if "bert" in options.parts else []:
        for method, changes in [("ours", {}), ("plain CE", PLAIN_CE)]:
            measure(method, changed, task, 8, 0, changes, model=BERT)
    if "unbalanced" in options.parts:
        uneven = Results(options.results, "unbalanced")
        for seed, task in product(range(2), ("cr", "sst5", "ag_news")):
            for method, function in [("ours", ours), ("setfit", peers.setfit)]:
                rows = unbalanced(options.data, task, seed)
                uneven.measure(function, MINILM, *rows, seed, task=task, seed=seed, method=method)
        print((100 * uneven.frame().pivot_table(["accuracy", "macro_f1"], "task", "method", margins=True)).round(1))

    table = results.frame()
    with pd.option_context("display.width", 200, "display.max_columns", 30):
        print((100 * table.pivot_table("accuracy", ["model", "shots", "task"], "method")).round(1))
        if "64" in options.parts:
            paired = 100 * table.query("task == 'sst2' and shots == 64").pivot_table("accuracy", "seed", "method")
            for method in ("ours", "ours, all rows"):
                lead = (paired[method] - paired.setfit).to_numpy()
                print(f"sst2, {method}, less SetFit: {lead.mean():+.1f}", np.round(paired_interval(lead), 1))
        if "seconds" in table:
            timed = table.query("seed == 0 and shots < 64").dropna(subset="seconds")
            print(timed.pivot_table("seconds", "task", "method", "sum", margins=True).round(1))
