"""How each proven model family names its parts. The packed path calls these modules; it computes nothing of theirs."""

from typing import Any

import torch
from torch import Tensor, nn

from .layout import additive

Heads = tuple[Tensor, Tensor, Tensor]  # queries, keys and values, each tokens × hidden


class Bert:
    def __init__(self, model: Any) -> None:
        self.model, self.base, self.config = model, model.base_model, model.config

    @property
    def layers(self) -> nn.ModuleList:
        return self.base.encoder.layer

    def positions(self, input_ids: Tensor) -> Tensor:
        return torch.arange(input_ids.shape[1], device=input_ids.device).expand_as(input_ids)

    def embed(self, ids: Tensor, types: Tensor, positions: Tensor) -> Tensor:
        return self.base.embeddings(input_ids=ids, token_type_ids=types, position_ids=positions)

    def attention_kind(self, layer: Any) -> str:
        """Layers of one kind share their masks."""
        return "full_attention"

    def attention_bias(self, kind: str, width: int, like: Tensor) -> Tensor | None:
        """A term that depends only on the distance between two tokens, which packing keeps."""
        return None

    def attention_dropout(self, layer: Any) -> float:
        return layer.attention.self.dropout.p

    def linears(self, layer: Any) -> tuple[nn.Linear, nn.Linear, nn.Linear, nn.Linear]:
        """Query, key, value and output."""
        attention = layer.attention.self
        return attention.query, attention.key, attention.value, layer.attention.output.dense

    def before_attention(self, layer: Any, hidden: Tensor) -> Heads:
        query, key, value, _ = self.linears(layer)
        return query(hidden), key(hidden), value(hidden)

    def after_attention(self, layer: Any, context: Tensor, hidden: Tensor) -> Tensor:
        return layer.feed_forward_chunk(layer.attention.output(context, hidden))

    def after_layers(self, hidden: Tensor) -> Tensor:
        return hidden

    def head(self, pooled: Tensor) -> Tensor:
        return self.model.classifier(self.model.dropout(self.base.pooler(pooled[:, None])))

    @property
    def head_dense(self) -> nn.Linear | None:
        """The head's hidden layer, where it can be set to pass its input on."""
        return self.base.pooler.dense

    head_pooling = "cls"
    can_average = True
    # Scale and shift that put the head's activation on its straight part.
    straight_line = (0.1, 0.0)


class Electra(Bert):
    straight_line = (0.2, 0.0)

    def embed(self, ids: Tensor, types: Tensor, positions: Tensor) -> Tensor:
        hidden = super().embed(ids, types, positions)
        return self.base.embeddings_project(hidden) if hasattr(self.base, "embeddings_project") else hidden

    def head(self, pooled: Tensor) -> Tensor:
        return self.model.classifier(pooled[:, None])

    @property
    def head_dense(self) -> nn.Linear:
        return self.model.classifier.dense


class Roberta(Electra):
    straight_line = Bert.straight_line

    def positions(self, input_ids: Tensor) -> Tensor:
        padding = self.base.embeddings.padding_idx
        real = input_ids != padding
        return real.cumsum(1) * real + padding


class MPNet(Roberta):
    def embed(self, ids: Tensor, types: Tensor, positions: Tensor) -> Tensor:
        return self.base.embeddings(input_ids=ids, position_ids=positions)

    def attention_bias(self, kind: str, width: int, like: Tensor) -> Tensor:
        return self.base.encoder.compute_position_bias(like.new_empty(1, width))

    def attention_dropout(self, layer: Any) -> float:
        return layer.attention.attn.dropout.p

    def linears(self, layer: Any) -> tuple[nn.Linear, nn.Linear, nn.Linear, nn.Linear]:
        attention = layer.attention.attn
        return attention.q, attention.k, attention.v, attention.o

    def after_attention(self, layer: Any, context: Tensor, hidden: Tensor) -> Tensor:
        attention = layer.attention
        hidden = attention.LayerNorm(attention.dropout(attention.attn.o(context)) + hidden)
        return layer.output(layer.intermediate(hidden), hidden)


class DistilBert(Bert):
    straight_line = (0.1, 0.3)

    @property
    def layers(self) -> nn.ModuleList:
        return self.base.transformer.layer

    def embed(self, ids: Tensor, types: Tensor, positions: Tensor) -> Tensor:
        return self.base.embeddings(input_ids=ids, position_ids=positions)

    def attention_dropout(self, layer: Any) -> float:
        return layer.attention.dropout.p

    def linears(self, layer: Any) -> tuple[nn.Linear, nn.Linear, nn.Linear, nn.Linear]:
        attention = layer.attention
        return attention.q_lin, attention.k_lin, attention.v_lin, attention.out_lin

    def after_attention(self, layer: Any, context: Tensor, hidden: Tensor) -> Tensor:
        hidden = layer.sa_layer_norm(layer.attention.out_lin(context) + hidden)
        return layer.output_layer_norm(layer.ffn.ff_chunk(hidden) + hidden)

    def head(self, pooled: Tensor) -> Tensor:
        return self.model.classifier(self.model.dropout(self.model.pre_classifier(pooled).relu()))

    @property
    def head_dense(self) -> nn.Linear:
        return self.model.pre_classifier


class ModernBert(Bert):
    can_average = False
    head_dense = None

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.head_pooling = self.config.classifier_pooling

    @property
    def layers(self) -> nn.ModuleList:
        return self.base.layers

    def embed(self, ids: Tensor, types: Tensor, positions: Tensor) -> Tensor:
        hidden = self.base.embeddings(input_ids=ids)
        self.rotations = {kind: self.base.rotary_emb(hidden, positions, kind) for kind in set(self.config.layer_types)}
        return hidden

    def attention_kind(self, layer: Any) -> str:
        return layer.attention_type

    def attention_bias(self, kind: str, width: int, like: Tensor) -> Tensor | None:
        if kind == "full_attention" or width <= self.config.sliding_window:
            return None
        columns = torch.arange(width, device=like.device)
        return additive((columns[:, None] - columns).abs() <= self.config.sliding_window, like.dtype)

    def attention_dropout(self, layer: Any) -> float:
        return layer.attn.attention_dropout

    def before_attention(self, layer: Any, hidden: Tensor) -> Heads:
        from transformers.models.modernbert.modeling_modernbert import apply_rotary_pos_emb

        heads = layer.attn.Wqkv(layer.attn_norm(hidden)).view(len(hidden), 3, -1, layer.attn.head_dim)
        query, key, value = heads.unbind(1)
        cos, sin = self.rotations[layer.attention_type]
        query, key = apply_rotary_pos_emb(query, key, cos[0], sin[0], unsqueeze_dim=1)
        return query.flatten(1), key.flatten(1), value.flatten(1)

    def after_attention(self, layer: Any, context: Tensor, hidden: Tensor) -> Tensor:
        hidden = hidden + layer.attn.out_drop(layer.attn.Wo(context))
        return hidden + layer.mlp(layer.mlp_norm(hidden))

    def after_layers(self, hidden: Tensor) -> Tensor:
        return self.base.final_norm(hidden)

    def head(self, pooled: Tensor) -> Tensor:
        return self.model.classifier(self.model.drop(self.model.head(pooled)))


_FAMILIES: dict[str, type[Bert]] = {
    "Bert": Bert,
    "Roberta": Roberta,
    "XLMRoberta": Roberta,
    "MPNet": MPNet,
    "Electra": Electra,
    "DistilBert": DistilBert,
    "ModernBert": ModernBert,
}


def unwrap(model: Any) -> Any:
    """The transformers model inside a PeftModel."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def family_of(model: Any) -> Bert | None:
    """Only for the stock classes themselves: a subclass, or a learnt prompt, may compute something else."""
    if getattr(getattr(model, "active_peft_config", None), "is_prompt_learning", False):
        return None
    model = unwrap(model)
    family = _FAMILIES.get(type(model).__name__.removesuffix("ForSequenceClassification"))
    stock = type(model).__module__.startswith("transformers.models.")
    return family(model) if family and stock and not getattr(model.config, "is_decoder", False) else None
