"""The one function that gives a batch's embedding and logits. Training, MoCo and prediction all call it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..options import Pooling
from .families import family_of, unwrap
from .graphs import Graphs
from .packing import pack, packed_pass

TOKEN_INPUTS = ("input_ids", "attention_mask", "token_type_ids")


class Features(NamedTuple):
    embedding: Tensor  # pooled, and not yet normalised
    logits: Tensor


def reads_last_token(model: Any) -> bool:
    """A decoder's first token sees no later text."""
    model = unwrap(model)
    return hasattr(model, "score") or any(
        getattr(model.config, kind, False) for kind in ("is_decoder", "is_encoder_decoder")
    )


def why_padded(model: Any, batch: Mapping[str, Tensor]) -> str | None:
    """The reason that this batch must take the stock path, if there is one."""
    if (family := family_of(model)) is None:
        return f"packing is not proven for {type(model).__name__}"
    if any(hasattr(layer, "_hf_hook") for layer in family.layers):
        return "a device map moves the model's layers"
    if others := batch.keys() - TOKEN_INPUTS:
        return f"the batch has {', '.join(sorted(others))}"
    mask = batch.get("attention_mask")
    if mask is not None and (mask.ndim != 2 or not (mask[:, 0].all() & (mask[:, 1:] <= mask[:, :-1]).all())):
        # The stock head then reads a padding token, which packing would drop.
        return "the batch is not padded on the right"
    return None


def _padded_pass(model: Any, batch: Mapping[str, Tensor], pooling: Pooling) -> tuple[Tensor, Tensor]:
    outputs = []
    with unwrap(model).base_model.register_forward_hook(lambda _module, _inputs, output: outputs.append(output[0])):
        logits = model(**batch, return_dict=True).logits
    given = batch["input_ids"] if "input_ids" in batch else batch["inputs_embeds"]
    hidden = outputs[0][:, -given.shape[1] :]  # without a learnt prompt
    mask = batch["attention_mask"].long() if "attention_mask" in batch else torch.ones_like(hidden[..., 0]).long()
    if pooling == "mean":
        return (hidden * mask[..., None]).sum(1) / mask.sum(1, keepdim=True).clamp(min=1), logits
    position = mask.cumsum(1).argmax(1) if reads_last_token(model) else mask.argmax(1)
    return hidden.gather(1, position[:, None, None].expand(-1, 1, hidden.shape[2]))[:, 0], logits


def features(
    model: Any,
    batch: Mapping[str, Tensor],
    pooling: Pooling = "cls",
    packing: bool = True,
    graphs: Graphs | None = None,
) -> Features:
    family = family_of(model) if packing and not why_padded(model, batch) else None
    if family:
        run = graphs.packed_pass if graphs else packed_pass
        outputs = run(family, *pack(family, batch, few_shapes=graphs is not None), pooling)
    else:
        outputs = _padded_pass(model, batch, pooling)
    return Features(*(output.to(torch.promote_types(output.dtype, torch.float32)) for output in outputs))
