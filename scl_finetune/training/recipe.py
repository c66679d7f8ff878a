"""The rules that fill in the options marked auto. They see only the size and shape of the data and the model."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..options import Options, Pooling
from .objective import RARE_SHARE
from .views import differ_by_dropout

PAPER = {
    "pooling": "cls",
    "head": "random",
    "label_examples": False,
    "freeze_embeddings": False,
    "class_weights": "none",
    "sampler": "random",
    "reduction": "sum",
    "scl_lambda": 0.9,
    "temperature": 0.3,
    "batch_size": 16,
    "learning_rate": 1e-5,
}
PAPER_EPOCHS, PAPER_LEAST_STEPS = 3, 100
# A smaller validation split ranks checkpoints by chance more than by merit.
ROWS_TO_PICK_BY = 1000
LARGE_BATCH = 256
FEW_ROWS = 1024
FEW_CLASSES, MANY_CLASSES = 10, 50
# A sentence encoder learns most of what plenty of rows can teach in this many epochs.
QUICK_EPOCHS = 1.5
# A run of up to this many epochs has no time to overfit, and dropout only holds it back.
BRIEF_EPOCHS = 2
# Updating a larger table of word embeddings would cost a good part of each step, and gigabytes.
LARGE_VOCABULARY = 65_536


@dataclass
class Shape:
    rows: int
    class_sizes: np.ndarray
    validation_rows: int
    pairs: bool
    multi_label: bool
    own_pooling: Pooling | None  # a sentence encoder's
    can_average: bool
    width: int
    depth: int
    head_scale: float = 0.0  # the root mean square of the last layer's weights, once it is set
    vocabulary: int = 0

    @property
    def rows_a_class(self) -> float:
        return self.rows / max(len(self.class_sizes), 1)

    @property
    def has_rare_class(self) -> bool:
        return bool(len(self.class_sizes)) and self.class_sizes.min() < RARE_SHARE * self.class_sizes.mean()

    @property
    def learns_quickly(self) -> bool:
        """A sentence encoder starts near a task of one text and one label."""
        return self.own_pooling is not None and not self.pairs and not self.multi_label


def _rate_scale(shape: Shape, options: Options) -> float:
    """Wider and deeper models need smaller steps: 1 for MiniLM, 0.25 for a base model. Adapters need larger ones."""
    return min((384 / shape.width) ** 1.5 * math.sqrt(6 / shape.depth), 4) * (8 if options.lora else 1)


def _rounded(value: float) -> float:
    return float(f"{value:.2g}")


def _ramp(rows: float, few: int, many: int) -> float:
    """0 up to `few` rows and 1 from `many`, rising evenly with the logarithm between."""
    return float(np.interp(math.log(rows), [math.log(few), math.log(many)], [0, 1]))


def _scarcity(rows: int) -> float:
    """1 while the encoder can learn the rows by heart, falling to 0 as they become too many."""
    return 1 - _ramp(rows, 400, FEW_ROWS)


def _usual_rows_to_see(rows: int) -> float:
    return 70 * rows**0.6


def _rows_to_see(shape: Shape) -> float:
    usual = _usual_rows_to_see(shape.rows)
    quick = max(_usual_rows_to_see(FEW_ROWS) * (shape.rows / FEW_ROWS) ** (1 / 3), QUICK_EPOCHS * shape.rows)
    return max(min(usual, quick) if shape.learns_quickly else usual, shape.rows)


def _words_recur(shape: Shape) -> float:
    """From 0 to 1, as a class gets enough rows for its telling words to recur."""
    return _ramp(shape.class_sizes.mean(), 16, 32)


def _word_learning(shape: Shape, options: Options) -> float:
    """From 0 to 1: how far word embeddings take over from the layers as the place where single words are learnt.

    With plenty of rows, the layers no longer overfit them.
    """
    if not shape.learns_quickly or options.lora or shape.vocabulary > LARGE_VOCABULARY:
        return 0.0
    return min(_words_recur(shape), _scarcity(shape.class_sizes.sum()))


def _shared_gradient(shape: Shape) -> float:
    """Steps that move all tokens alike cannot learn single words by heart."""
    handful = 1 - max(_words_recur(shape), _ramp(shape.class_sizes.sum(), 64, 192))
    return _rounded(7**handful)


def final_prior(sizes: np.ndarray, shares: np.ndarray, separation: float) -> np.ndarray:
    """The prior of a head that is set after training: the classes' `shares` if rows are plenty or teach nothing.

    On few rows the encoder learns a small class by heart and puts unseen texts with the large ones, so the prior leans
    the other way. It leans less with many classes, whose logits lie closer, and no further for a rare class.
    """
    present, rows = sizes > 0, sizes.sum()
    # Two standard errors of an AUC: a handful of rows outside the largest class cannot show that they teach nothing.
    doubt = 2 / math.sqrt(12 * max(rows - sizes.max(), 1))
    taught = np.interp(separation + doubt, [0.6, 0.9], [0, 1])
    follow = _ramp(rows, FEW_ROWS, 10_000) + _scarcity(rows) * (1 - taught)
    lean = 3 / present.sum() * _scarcity(rows) * taught
    lifted = np.maximum(sizes, RARE_SHARE * sizes[present].mean())
    odds = present * shares**follow / lifted**lean
    return odds / odds.sum()


def for_model(shape: Shape, options: Options) -> dict[str, Any]:
    if options.mode == "simcse":
        # Two views of a text share its length, which the encoder learns to match by unless most lengths are equal.
        crop = {} if shape.pairs else {"crop": 32}
        if options.recipe == "paper":
            return {"pooling": "cls", "label_examples": False} | crop
        return {"pooling": shape.own_pooling or "mean", "label_examples": False, "freeze_embeddings": True} | crop
    if options.recipe == "paper":
        return PAPER
    # A plain model's [CLS] means little until it has seen a few thousand rows.
    averaged = shape.own_pooling == "mean" or (shape.own_pooling is None and shape.rows < 2000 and not shape.pairs)
    fine_grained = shape.rows <= FEW_ROWS and len(shape.class_sizes) >= MANY_CLASSES and not shape.multi_label
    return {
        "pooling": "mean" if averaged and shape.can_average else "cls",
        "head": "centres",
        "label_examples": not shape.pairs and (shape.rows_a_class < 200 or options.label_descriptions is not None),
        "freeze_embeddings": not (options.embedding_learning_rate or _word_learning(shape, options)),
        "dropout": not fine_grained or differ_by_dropout(options),
        "class_weights": "rare" if shape.has_rare_class else "none",
        "sampler": "class-aware",
    }


def _simcse(shape: Shape, options: Options) -> tuple[dict[str, Any], float]:
    rate = 3e-5 if shape.own_pooling else 2e-4
    chosen = {
        "scl_lambda": 1.0,
        "temperature": 0.05 if shape.pairs or options.recipe == "paper" else 0.1,
        "projection": not shape.pairs,
        "batch_size": 64 if shape.pairs else 32,
        "learning_rate": _rounded(rate * _rate_scale(shape, options)),
    }
    return chosen, max(shape.rows, 30 * min(chosen["batch_size"], shape.rows))


def _supervised(shape: Shape, options: Options) -> tuple[dict[str, Any], float]:
    """The choices, and the number of rows to see in all."""
    if options.recipe == "paper":
        return {}, max(PAPER_EPOCHS * shape.rows, PAPER_LEAST_STEPS * PAPER["batch_size"])  # type: ignore[operator]
    plenty = _ramp(shape.rows, 1000, 10_000)
    # A batch holds 16 classes at most, and only cross-entropy sets a row against the others.
    crowded = _ramp(len(shape.class_sizes), FEW_CLASSES, MANY_CLASSES)
    weight = 0.9 - 0.7 * plenty
    if shape.multi_label:  # BCE is a mean over the labels, and shrinks beside the contrastive term as they grow
        weight /= weight + (1 - weight) * len(shape.class_sizes) / 2
    else:
        weight = min(weight, 0.9 - 0.6 * crowded)
    batch_size = math.ceil(shape.rows / math.ceil(shape.rows / 32))  # so that no last batch is tiny
    full_batch = max(batch_size, min(shape.rows, 28))  # 33 rows make two batches, and must not halve the run
    seen = max(30 * full_batch, _rows_to_see(shape))
    rate = 1e-4 * (1 + _ramp(shape.rows, 80, 400)) * min(1, math.sqrt(32_000 / seen)) * _rate_scale(shape, options)
    chosen = {
        "scl_lambda": _rounded(weight),
        "temperature": 0.1,
        "batch_size": batch_size,
        "learning_rate": _rounded(rate),
        "head_learning_rate": _rounded(
            shape.head_scale * (0.004 + 0.036 * plenty if options.head == "centres" else 0.04)
        ),
    }
    return chosen, seen


def _for_words(strength: float, rate: float, steps: float, given: dict[str, Any]) -> dict[str, float]:
    """Fast word embeddings, and layers that decay towards their start. Each alone helps some tasks and hurts others."""
    rate = given.get("learning_rate", _rounded(rate * (1 + strength / 2)))
    return {
        "learning_rate": rate,
        "embedding_learning_rate": _rounded(10 * strength * rate),
        "decay_to_start": _rounded(3.2 * strength / (rate * steps)),
    }


def for_optimiser(options: Options, steps: int) -> dict[str, Any]:
    """TrainingArguments fields, which --set overrides."""
    if options.mode == "simcse":
        # Its gradients shrink by orders of magnitude in the first steps; Adam must forget those, or it stops moving.
        return {"warmup_steps": 0, "adam_beta2": 0.9, "weight_decay": 0.01}
    return {"warmup_steps": steps // 10, "weight_decay": 0.01}


def for_schedule(shape: Shape, options: Options, given: dict[str, Any], rows_a_step: int) -> dict[str, Any]:
    """`rows_a_step` multiplies the batch size: processes × accumulation."""
    chosen, seen = (_simcse if options.mode == "simcse" else _supervised)(shape, options)
    batch_size = given.get("batch_size", chosen.get("batch_size", options.batch_size))
    steps_an_epoch = math.ceil(shape.rows / (batch_size * rows_a_step))
    if "epochs" not in given and "max_steps" not in given:
        chosen["max_steps"] = math.ceil(seen / min(batch_size * rows_a_step, shape.rows))
    epochs = given.get("epochs") or (given | chosen)["max_steps"] / steps_an_epoch
    if batch_size > LARGE_BATCH and options.device == "cpu":
        chosen["chunk_size"] = 32
    if options.mode == "simcse":
        return chosen | {"best_metric": "spearman" if shape.validation_rows else "last"}
    if options.recipe == "auto" and "freeze_embeddings" not in given and (strength := _word_learning(shape, options)):
        steps = max(epochs * steps_an_epoch, seen / chosen["batch_size"])  # a shortened run must not decay harder
        chosen |= _for_words(strength, chosen["learning_rate"], steps, given)
    brief = shape.learns_quickly and shape.rows > FEW_ROWS and epochs <= BRIEF_EPOCHS
    if brief and options.recipe == "auto" and not differ_by_dropout(options):
        chosen["dropout"] = False
    if shape.learns_quickly and options.recipe == "auto" and not options.lora:
        hurried = brief and not (chosen | given).get("dropout", True)  # the shared part only slows such a run
        chosen["shared_gradient"] = 0.0 if hurried else _shared_gradient(shape)
    picks = (
        shape.validation_rows >= ROWS_TO_PICK_BY and epochs > 1 and given.get("scl_lambda") != 1 and not options.shots
    )
    metric = "macro_f1" if shape.has_rare_class or shape.multi_label else "accuracy"
    return chosen | {"best_metric": metric if picks else "last"}
