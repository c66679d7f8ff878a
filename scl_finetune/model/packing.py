"""The forward pass without padding."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..options import Pooling
from .families import Bert, Heads
from .kernels import dropout, kernels
from .layout import Block, Layout, additive, plan, sizes

# Not cuDNN's, which spends 0.2 s or more on each new shape, and packed batches have many.
READY_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def _attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, p: float) -> Tensor:
    if mask is not None:
        mask = mask.to(query.dtype)
    if query.is_cuda:
        with sdpa_kernel(READY_ATTENTION):
            return functional.scaled_dot_product_attention(query, key, value, mask, p)
    if p == 0 or not query.is_cpu:
        return functional.scaled_dot_product_attention(query, key, value, mask, p)
    # With dropout, torch's CPU attention is these same steps around a far slower mask.
    scores = (query * query.shape[-1] ** -0.5) @ key.mT
    return dropout((scores if mask is None else scores.add_(mask)).softmax(-1), p) @ value


def _attention(
    heads: Heads, count: int, blocks: list[Block], masks: list[Tensor | None], p: float, first_only: bool
) -> Tensor:
    """With `first_only`, only each text's first token need get its own context."""
    parts = [part.split(sizes(blocks)) if len(blocks) > 1 else [part] for part in heads]
    contexts = []
    for block, mask, *flat in zip(blocks, masks, *parts, strict=True):
        query, key, value = (part.reshape(block.rows, block.width, count, -1).transpose(1, 2) for part in flat)
        if first_only and not block.mixed:
            query, mask = query[:, :, :1], None if mask is None else mask[..., :1, :]
        context = _attend(query, key, value, mask, p).expand_as(value)
        contexts.append(context.transpose(1, 2).reshape(flat[0].shape))
    return torch.cat(contexts) if len(contexts) > 1 else contexts[0]


def _masks(family: Bert, kind: str, layout: Layout, like: Tensor) -> list[Tensor | None]:
    masks = []
    for block, apart in zip(layout.blocks, layout.masks(like.dtype), strict=True):
        bias = family.attention_bias(kind, block.width, like)
        masks.append(apart if bias is None else bias if apart is None else apart + bias)
    return masks


def _means(layout: Layout, hidden: Tensor) -> Tensor:
    exact = hidden.to(torch.promote_types(hidden.dtype, torch.float32))
    sums = exact.new_zeros(len(layout.lengths) + 1, hidden.shape[1]).index_add(0, layout.owners, exact)
    return (sums[:-1] / layout.lengths[:, None]).to(hidden.dtype)


def _attends_evenly(family: Bert, layer: Any, hidden: Tensor) -> bool:
    """Whether its queries are zero and stay so, as the averaging layer's do. A GPU would have to be waited for."""
    if not (hidden.is_cpu and family.can_average):
        return False
    query, _, value, _ = family.linears(layer)
    if {type(query), type(value)} != {nn.Linear} or query.bias.any() or query.weight.any():
        return False
    learns = torch.is_grad_enabled() and any(weight.requires_grad for weight in layer.parameters())
    return not learns and family.attention_bias(family.attention_kind(layer), 1, hidden) is None


def _layer(
    family: Bert, layer: Any, layout: Layout, masks: list[Tensor | None], read: Tensor | None, hidden: Tensor
) -> Tensor:
    """One encoder layer. After attention, only the tokens in `read` go on."""
    p = family.attention_dropout(layer) if layer.training else 0.0
    if read is not None and p == 0 and _attends_evenly(family, layer, hidden):
        _, _, value, _ = family.linears(layer)
        context, hidden = value(_means(layout, hidden)), hidden.index_select(0, read)
    else:
        with kernels(hidden, layer.training):
            heads = family.before_attention(layer, hidden)
        context = _attention(heads, family.config.num_attention_heads, layout.blocks, masks, p, read is not None)
        if read is not None:
            context, hidden = context.index_select(0, read), hidden.index_select(0, read)
    with kernels(hidden, layer.training):
        return family.after_attention(layer, context, hidden)


def traceable_pass(family: Bert, batch: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
    """For export, whose shapes cannot depend on the texts: padded, but with the last layer cut to [CLS]."""
    input_ids = batch["input_ids"]
    rows, width = input_ids.shape
    types = batch.get("token_type_ids", torch.zeros_like(input_ids))
    hidden = family.embed(input_ids, types, family.positions(input_ids))
    mask = additive(batch["attention_mask"][:, None, None] > 0, hidden.dtype)
    if (bias := family.attention_bias("full_attention", width, hidden)) is not None:
        mask = mask + bias
    blocks = [Block(rows, width, mixed=False)]
    for layer in family.layers:
        heads, is_last = family.before_attention(layer, hidden), layer is family.layers[-1]
        context = _attention(heads, family.config.num_attention_heads, blocks, [mask], 0.0, is_last)
        if is_last:
            context, hidden = context[:, :1], hidden[:, :1]
        hidden = family.after_attention(layer, context, hidden)
    return hidden[:, 0], family.head(hidden[:, 0])


def pack(family: Bert, batch: Mapping[str, Tensor], few_shapes: bool = False) -> tuple[Layout, Tensor]:
    """For a batch that is padded on the right: its layout, and each slot's id, type and position."""
    input_ids = batch["input_ids"]
    lengths = batch.get("attention_mask", torch.ones_like(input_ids)).long().sum(1).tolist()
    layout = plan(lengths, input_ids.device, few_shapes)
    types = batch.get("token_type_ids", torch.zeros_like(input_ids))
    return layout, layout.spread(torch.stack([input_ids, types, family.positions(input_ids)]))


def packed_pass(family: Bert, layout: Layout, tokens: Tensor, pooling: Pooling) -> tuple[Tensor, Tensor]:
    """The pooled embedding and the logits. It never waits for the device, so it can be recorded."""
    with kernels(layout.owners, family.base.training):
        hidden = family.embed(*tokens[:, None])[0]

    masks = {
        kind: _masks(family, kind, layout, hidden) for kind in sorted(set(map(family.attention_kind, family.layers)))
    }
    needs_mean = "mean" in (pooling, family.head_pooling)
    for layer in family.layers:
        read = layout.starts if layer is family.layers[-1] and not needs_mean else None
        step = partial(_layer, family, layer, layout, masks[family.attention_kind(layer)], read)
        if getattr(layer, "gradient_checkpointing", False) and layer.training and torch.is_grad_enabled():
            hidden = layer._gradient_checkpointing_func(step, hidden)  # type: ignore[operator]
        else:
            hidden = step(hidden)
    hidden = family.after_layers(hidden)

    pooled = {"cls": hidden.index_select(0, layout.starts) if needs_mean else hidden}
    if needs_mean:
        pooled["mean"] = _means(layout, hidden)
    return pooled[pooling], family.head(pooled[family.head_pooling])
