"""Whole data sets: accuracy and time beside the stock Trainer, multi-label beside BCE, calibration and rejection."""

import peers
from common import MINILM, Results, arguments, load, scratch
from few_shot import ALL_ROWS, changed, ours
from sklearn.metrics import roc_auc_score

from scl_finetune import finetune
from scl_finetune.data import splits
from scl_finetune.experiments.compare import paired_interval

RATES = (1e-4, 3e-4)


def preset(data, task, options):
    scores = finetune(task=task, data_dir=data, output_dir=scratch(), report=False, **options).metrics["test"]
    return {name: scores[name] for name in ("accuracy", "macro_f1", "ece") if name in scores}


def rejection(data, options):
    train, validation = (load(data, "clinc150", split).query("label != 'oos'") for split in ("train", "validation"))
    run = finetune(train=train, validation=validation, output_dir=scratch(), report=False, **options)
    test = run.predictor().predict(load(data, "clinc150", "test"), reject=0.05)
    inside = test.label != "oos"
    return {
        "auroc_typicality": roc_auc_score(inside, test.typicality),
        "auroc_softmax": roc_auc_score(inside, test.confidence),
        "wrongly_rejected": test.rejected[inside].mean(),
        "rightly_rejected": test.rejected[~inside].mean(),
    }


if __name__ == "__main__":
    options = arguments(__doc__, "stock", "ours", "folds", "calibration", "multi-label", "rejection").parse_args()
    results, data = Results(options.results, "full_data"), options.data

    def race(rows, seed, task, sides, rates=RATES):
        for rate in rates if "stock" in sides else []:
            results.measure(
                peers.stock_trainer, MINILM, *rows, rate, seed, task=task, seed=seed, method=f"stock {rate:g}"
            )
        if "ours" in sides:
            results.measure(ours, MINILM, *rows, seed, task=task, seed=seed, method="ours")

    def verdict(task):
        runs = results.frame().query("task == @task")
        scores = 100 * runs.pivot_table("accuracy", "seed", "method")
        stock = scores[scores.filter(like="stock").mean().idxmax()]
        print(task, runs.groupby("method")[["accuracy", "seconds"]].mean().round(4), sep="\n")
        for method in scores.filter(like="ours"):
            low, high = paired_interval((scores[method] - stock).to_numpy())
            print(f"{method}, less the stock Trainer's better rate: {low:+.1f} to {high:+.1f}")

    trec, banking = ([load(data, task, split) for split in ("train", "test")] for task in ("trec", "banking77"))
    # One seed cannot tell a point's difference on trec's 500 test rows. Three show that the lower rate suits it.
    for seed in range(10):
        race(trec, seed, "trec", options.parts, RATES if seed < 3 else [min(RATES)])
        if "ours" in options.parts:  # the stock Trainer holds no rows out
            results.measure(changed, MINILM, *trec, seed, ALL_ROWS, task="trec", seed=seed, method="ours, all rows")
    if {"stock", "ours"} <= set(options.parts):
        verdict("trec")
    race(banking, 0, "banking77", options.parts)
    if "folds" in options.parts:
        rows = trec[0]
        fold = splits.folds(rows.label.factorize()[0], splits.units(rows), 5, seed=0)
        for seed in range(5):
            race([rows[fold != seed], rows[fold == seed]], seed, "trec folds", ["stock", "ours"])
        verdict("trec folds")
    if "calibration" in options.parts:
        results.measure(preset, data, "emotion", {}, task="emotion", method="ours")
        for task, shots in [("emotion", 8), ("banking77", 5)]:
            for seed in range(3):
                changes = {"shots": shots, "seed": seed}
                results.measure(preset, data, task, changes, task=task, seed=seed, method=f"--shots {shots}")
    if "multi-label" in options.parts:
        for method, changes in [("ours", {}), ("plain BCE", {"scl_lambda": 0})]:
            results.measure(preset, data, "go_emotions", changes, task="go_emotions", method=method)
    if "rejection" in options.parts:
        for method, changes in [
            ("ours", {}),
            ("plain CE", {"scl_lambda": 0, "head": "random", "head_learning_rate": 3e-3, "shared_gradient": 1}),
        ]:
            results.measure(rejection, data, changes, task="clinc150", method=method)
    print(results.frame().to_string())
