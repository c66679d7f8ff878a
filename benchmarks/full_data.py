"""Whole data sets: accuracy and time beside the stock Trainer, multi-label beside BCE, calibration and rejection."""

import peers
from common import MINILM, Results, arguments, load, scratch
from few_shot import ours
from sklearn.metrics import roc_auc_score

from scl_finetune import finetune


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
    options = arguments(__doc__, "stock", "ours", "calibration", "multi-label", "rejection").parse_args()
    results, data = Results(options.results, "full_data"), options.data
    # trec has 500 test rows, so one seed cannot tell a point's difference.
    for task, seed in [("trec", 0), ("trec", 1), ("trec", 2), ("banking77", 0)]:
        rows, key = [load(data, task, split) for split in ("train", "test")], {"task": task, "seed": seed}
        for rate in (1e-4, 3e-4) if "stock" in options.parts else []:
            results.measure(peers.stock_trainer, MINILM, *rows, rate, seed, **key, method=f"stock {rate:g}")
        if "ours" in options.parts:
            results.measure(ours, MINILM, *rows, seed, **key, method="ours")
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
            ("plain CE", {"scl_lambda": 0, "head": "random", "head_learning_rate": 3e-3}),
        ]:
            results.measure(rejection, data, changes, task="clinc150", method=method)
    print(results.frame().to_string())
