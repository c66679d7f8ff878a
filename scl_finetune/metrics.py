"""Scores, from 0 to 1. The built-in ones need no network; others come from the evaluate library."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from .errors import SCLError, first_line

Scorer = Callable[[np.ndarray, np.ndarray], dict[str, float]]
CALIBRATION_BINS = 15
UNIFORMITY_ROWS = 3000
LOWER_IS_BETTER = ("ece", "alignment", "uniformity")
BUILT_IN = ("accuracy", "macro_f1", "micro_f1", "matthews_correlation", "ece")


def reliability(confidence: np.ndarray, correct: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each occupied bin of confidence: its mean confidence, its accuracy and its size."""
    bins = np.minimum((confidence * CALIBRATION_BINS).astype(int), CALIBRATION_BINS - 1)
    sizes = np.bincount(bins)
    used = sizes > 0
    return (
        np.bincount(bins, confidence)[used] / sizes[used],
        np.bincount(bins, correct)[used] / sizes[used],
        sizes[used],
    )


def calibration_error(confidence: np.ndarray, correct: np.ndarray) -> float:
    stated, actual, sizes = reliability(confidence, correct)
    return float(np.average(abs(stated - actual), weights=sizes))


def _matthews(truth: np.ndarray, predicted: np.ndarray) -> float:
    # From counts: scikit-learn builds the whole confusion matrix, 800 MB for 10,000 classes.
    classes = max(truth.max(), predicted.max()) + 2
    true, said = (np.bincount(values + 1, minlength=classes) / len(truth) for values in (truth, predicted))
    spread = np.sqrt((1 - true @ true) * (1 - said @ said))
    return float(((truth == predicted).mean() - true @ said) / spread) if spread > 0 else 0.0


def classification_scores(
    truth: np.ndarray, predicted: np.ndarray, confidence: np.ndarray, classes: int
) -> dict[str, float]:
    """Class numbers, or multi-hot rows, where accuracy means that all of a row's labels are right."""
    from sklearn.metrics import f1_score

    def f1(**how: Any) -> float:
        return float(f1_score(truth, predicted, zero_division=0, **how))

    if truth.ndim > 1:
        present = np.flatnonzero(truth.any(0) | predicted.any(0))
        exact = float((truth == predicted).all(1).mean())
        return {"accuracy": exact, "macro_f1": f1(average="macro", labels=present), "micro_f1": f1(average="micro")}
    return {
        "accuracy": float((truth == predicted).mean()),
        "macro_f1": f1(average="macro"),
        **({"f1": f1(average="macro", labels=[1])} if classes == 2 else {}),
        "matthews_correlation": _matthews(truth, predicted),
        "ece": calibration_error(confidence, truth == predicted),
        "majority_baseline": float(np.unique(truth, return_counts=True)[1].max() / len(truth)),
    }


def similarity_scores(first: np.ndarray, second: np.ndarray, scores: np.ndarray) -> dict[str, float]:
    """Spearman of cosine against score, with Wang and Isola's alignment (of the top fifth of scores) and uniformity."""
    from scipy.stats import spearmanr

    cosine = (first * second).sum(1)
    alike = scores >= scores.max() - np.ptp(scores) / 5
    points = np.concatenate([first, second])[:: 1 + 2 * len(first) // UNIFORMITY_ROWS]
    squared = 2 - 2 * (points @ points.T)[np.triu_indices(len(points), 1)]
    return {
        "spearman": float(np.nan_to_num(spearmanr(cosine, scores).statistic)),
        "alignment": float((2 - 2 * cosine[alike]).mean()),
        "uniformity": float(np.log(np.exp(-2 * squared).mean())),
    }


def _from_evaluate(name: str, classes: int, multi_label: bool) -> Scorer:
    import evaluate

    averaged = name in ("f1", "precision", "recall") and (classes > 2 or multi_label)
    try:
        download = evaluate.loading.DownloadConfig(max_retries=0)
        metric = evaluate.load(
            name, "multilabel" if multi_label else None, download_config=download, keep_in_memory=True
        )

        def score(truth: np.ndarray, predicted: np.ndarray) -> dict[str, float]:
            result = metric.compute(
                predictions=predicted, references=truth, **({"average": "macro"} if averaged else {})
            )
            return {key: float(value) for key, value in result.items()}

        # Tried now, so that a metric that does not fit fails before training.
        example = np.eye(2, classes, dtype=int) if multi_label else np.arange(classes)
        score(example, example)
    except Exception as error:  # a metric is a script, and may raise anything
        raise SCLError(
            f"Cannot use the metric {name!r}: {first_line(error)} "
            f"Offline, give the path of a metric script. Built in: {', '.join(BUILT_IN)}."
        ) from error
    return score


def extra_scorers(names: Iterable[str] | None, classes: int, multi_label: bool) -> list[Scorer]:
    built_in = (*BUILT_IN, "f1") if classes == 2 and not multi_label else BUILT_IN
    return [_from_evaluate(name, classes, multi_label) for name in names or [] if name not in built_in]
