"""Label names and descriptions as extra training rows, where the labelled rows bear them out."""

import re
from collections import Counter
from collections.abc import Mapping
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..config import read_mapping
from ..contrastive.pairs import unit
from ..data.columns import as_text
from ..data.labels import Classes, key
from ..data.reader import describe, is_path, read_table
from ..errors import SCLError, listing
from ..options import Source
from .head import class_means

# Names are used when rows lie nearer their own name than others by this many standard errors.
EVIDENCE = 1.0
# A name in a sentence is more like a row than the bare name is. With many classes these would crowd out the rows.
FRAMES = ["{}", "This is {}.", "It is about {}.", "I think this one is {}", "a text on {}", "What {}?"]
MOST_NAME_ROWS = 24


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))


def _is_code(phrase: str, tokenizer: Any) -> bool:
    """A few letters that are no word to the model, such as "loc". It learns their spelling, and that misleads it."""
    return bool(re.fullmatch("[a-z]{2,4}", phrase)) and len(tokenizer.tokenize(f" {phrase}")) > 1


def name_examples(classes: Classes, tokenizer: Any) -> list[tuple[int, str]]:
    """Names in plain words, without what all of them begin with. "0", "A", "cat_17" and a set of codes give none."""
    words = [[word.lower() for word in _words(name)] for name in classes.names]
    shared = len(list(takewhile(lambda column: len(set(column)) == 1, zip(*words, strict=False))))
    phrases = [" ".join(own[shared:]) for own in words]
    if sum(_is_code(phrase, tokenizer) for phrase in phrases) > len(phrases) / 2:
        return []
    counts = Counter(phrases)
    named = [
        (number, phrase) for number, phrase in enumerate(phrases) if counts[phrase] == 1 and len(phrase.encode()) > 1
    ]
    frames = FRAMES[: max(1, MOST_NAME_ROWS // len(classes))]
    return [(number, frame.format(phrase)) for number, phrase in named for frame in frames]


def description_examples(source: Source, classes: Classes, encoding: str | None) -> list[tuple[int, str]]:
    if source is None:
        return []
    if is_path(source) and Path(source).suffix.lower() in (".yaml", ".yml", ".json"):
        source = read_mapping(source)
    if isinstance(source, Mapping):
        pairs = [
            (label, str(text or ""))
            for label, texts in source.items()
            for text in (texts if isinstance(texts, list) else [texts])
        ]
    else:
        table = read_table(source, encoding)
        if len(table.columns) != 2:
            raise SCLError(
                f"{describe(source)} must have two columns, the label and its description, not {listing(table)}."
            )
        pairs = list(zip(*(as_text(table[column]) for column in table), strict=True))
    numbers = {key(value, classes.exact): number for number, value in enumerate(classes.values)}
    if unknown := [label for label, _ in pairs if key(label, classes.exact) not in numbers]:
        raise SCLError(f"--label-descriptions has {listing(unknown)}, but the labels are {listing(classes.values)}.")
    return [(numbers[key(label, classes.exact)], text.strip()) for label, text in pairs if text.strip()]


def borne_out(examples: Tensor, numbers: np.ndarray, rows: Tensor, targets: np.ndarray) -> np.ndarray:
    """A mask of the examples to keep: none unless they fit the rows as a whole, and none that its own rows shun."""
    named, which = np.unique(numbers, return_inverse=True)
    similarity = unit(rows) @ unit(class_means(unit(examples), which, len(named))).T
    if len(named) > 1:
        similarity -= similarity.mean(1, keepdim=True)
    own = torch.from_numpy(targets[:, named] > 0 if targets.ndim > 1 else targets[:, None] == named)
    similarity = (similarity - similarity.mean(0)) / similarity.std(0, correction=0).clamp(min=1e-9)
    affinity = (similarity * own).sum(0)
    # Under names that mean nothing this is about standard normal.
    evidence = affinity.sum() / own.sum().sqrt()
    return ((affinity > -own.sum(0).sqrt()) & (evidence > EVIDENCE)).numpy()[which]
