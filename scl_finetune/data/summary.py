"""What the user should know about their data before the first step."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ..errors import listing, log
from ..options import MULTILINGUAL_MODEL
from .corpus import Corpus
from .labels import class_sizes
from .splits import text_keys
from .tokenize import Tokens


def _class_lines(corpus: Corpus) -> Iterator[str]:
    if corpus.classes is None:
        return
    sizes, values = corpus.sizes, corpus.classes.values
    shown = [f"{values[at]!r} {sizes[at]:,}" for at in np.argsort(-sizes, kind="stable")]
    shown = shown if len(shown) <= 10 else [*shown[:4], "…", *shown[-4:]]
    yield f"{len(values):,} classes{' (multi-label)' * corpus.classes.multi_label}: {', '.join(shown)}"
    if "validation" in corpus.splits:
        absent = np.flatnonzero(class_sizes(corpus.splits["validation"].labels, len(values)) == 0)
        if len(absent):
            yield f"validation: no rows of {listing(values[at] for at in absent)}"


def _copies(corpus: Corpus) -> Iterator[str]:
    others = {name: split for name, split in corpus.splits.items() if name != "train"}
    trained = text_keys(corpus.train.texts) if others else np.array([])
    for name, split in others.items():
        if shared := int(np.isin(text_keys(split.texts), trained).sum()):
            yield f"{name}: {shared:,} of {len(split):,} texts are also in train, which flatters the score"


def _is_covered(texts: list[str], tokenizer: Any) -> bool:
    """An unknown script comes out as unknown tokens, or spelled by the letter or the byte."""
    texts = [text[:500] for text in texts]
    tokens = np.array([token for row in tokenizer(texts, add_special_tokens=False)["input_ids"] for token in row])
    joined = "".join("".join(texts).split())
    # In Chinese, Japanese and Korean a character rightly takes a whole token.
    allowance = sum(1.3 if character >= "\u2e80" else 0.7 for character in joined)
    foreign = sum(character >= "\u0370" and character.isalpha() for character in joined) > len(joined) / 2
    return not len(tokens) or (
        (tokens == tokenizer.unk_token_id).mean() < 0.1 and not (foreign and len(tokens) > allowance)
    )


def summarise(corpus: Corpus, tokens: Tokens, tokenizer: Any, max_length: int) -> None:
    lengths, truncated = tokens.lengths, (tokens.lengths >= max_length).mean()
    lines = [
        f"columns: {corpus.columns}",
        "rows: " + ", ".join(f"{len(split):,} {name}" for name, split in corpus.splits.items()),
        *_class_lines(corpus),
        *corpus.notes,
        *_copies(corpus),
        f"training tokens: median {np.median(lengths):.0f}; {truncated:.1%} truncated at {max_length}",
    ]
    log.info("Data\n  " + "\n  ".join(lines))
    texts = corpus.train.texts["text"]
    if not _is_covered(texts.iloc[:: 1 + len(texts) // 200].tolist(), tokenizer):
        log.warning(f"The model's tokenizer does not cover this language. Try --model {MULTILINGUAL_MODEL}")
