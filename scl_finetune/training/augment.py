"""Other views of a text: tokens deleted, repeated or masked, or the user's own function."""

import pkgutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import SCLError, first_line, log

TOKEN_SHARE = 0.15
FALLBACK_DROPOUT = 0.1

Edit = Callable[[list[int]], list[int]]


def _replace_some(replacement: Callable[[int], list[int]]) -> Edit:
    def edit(tokens: list[int]) -> list[int]:
        chosen = (torch.rand(len(tokens)) < TOKEN_SHARE).tolist()
        return [
            new for token, hit in zip(tokens, chosen, strict=True) for new in (replacement(token) if hit else [token])
        ]

    return edit


def _imported(name: str) -> Callable[[str], str]:
    if ":" not in name:
        raise SCLError(f"--augment cannot be {name!r}. Use dropout, delete, repeat, mask or MODULE:FUNCTION.")
    sys.path.append("")  # a console script does not look in the current folder
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise SCLError(f"--augment cannot find {name}: {first_line(error)}. Check the name.") from error
    finally:
        sys.path.pop()


def make_edit(augment: str | Callable[[str], str] | None, tokenizer: Any) -> Edit | None:
    if augment is None or augment == "dropout":
        return None
    if tokenizer is None:
        raise SCLError("Augmenting needs the tokenizer. Pass it to SCLTrainer as processing_class.")
    if augment == "mask" and tokenizer.mask_token_id is None:
        raise SCLError("This tokenizer has no mask token. Use --augment delete or --augment repeat.")
    replacements: dict[str, Callable[[int], list[int]]] = {
        "delete": lambda _: [],
        "repeat": lambda token: [token, token],
        "mask": lambda _: [tokenizer.mask_token_id],
    }
    if isinstance(augment, str) and augment in replacements:
        return _replace_some(replacements[augment])
    function = _imported(augment) if isinstance(augment, str) else augment

    def edit(tokens: list[int]) -> list[int]:
        text = function(tokenizer.decode(tokens))
        if not isinstance(text, str):
            raise SCLError(f"The augment function must return a text, not {type(text).__name__}.")
        return tokenizer.encode(text, add_special_tokens=False)

    return edit


def edited(batch: dict[str, Tensor], edit: Edit, tokenizer: Any, limit: int) -> dict[str, Tensor]:
    """Edit each stretch between special tokens, so that a pair stays a pair. No text grows past `limit`."""
    special = set(tokenizer.all_special_ids) - {tokenizer.unk_token_id}
    ids = batch["input_ids"]
    real = batch.get("attention_mask", torch.ones_like(ids)).bool()
    rows = []
    for tokens, types, mask in zip(ids, batch.get("token_type_ids", torch.zeros_like(ids)), real, strict=True):
        pairs = list(zip(tokens[mask].tolist(), types[mask].tolist(), strict=True))
        row, room = [], max(limit - len(pairs), 0)
        for (is_special, segment), stretch in groupby(pairs, lambda pair: (pair[0] in special, pair[1])):
            old = [token for token, _ in stretch]
            new = old if is_special else (edit(old) or old)[: len(old) + room]
            room -= len(new) - len(old)
            row += [(token, segment, 1) for token in new]
        rows.append(torch.tensor(row, device=ids.device))
    new_ids, new_types, new_mask = nn.utils.rnn.pad_sequence(rows, batch_first=True).unbind(2)
    result = {"input_ids": new_ids.masked_fill(new_mask == 0, tokenizer.pad_token_id), "attention_mask": new_mask}
    return result | ({"token_type_ids": new_types} if "token_type_ids" in batch else {})


@contextmanager
def some_dropout(encoder: nn.Module) -> Iterator[None]:
    """Two dropout views of a model with no dropout, such as ModernBERT, would be equal: lend it some."""
    layers = [part for part in encoder.modules() if isinstance(part, nn.Dropout)]
    if not layers:
        raise SCLError("This model has no dropout, so its views would be equal. Use --augment delete.")
    lent = [] if any(layer.p for layer in layers) else layers
    if lent:
        log.info(f"The model has no dropout; training with {FALLBACK_DROPOUT} so that its views differ.")
    try:
        for layer in lent:
            layer.p = FALLBACK_DROPOUT
        yield
    finally:
        for layer in lent:
            layer.p = 0.0
