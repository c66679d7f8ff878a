"""Changes that give a stock classifier mean pooling and a linear head, and leave it a stock classifier."""

import copy
from typing import Any

import torch
from torch import nn

from ..options import Pooling
from .families import Bert, ModernBert, family_of, unwrap

# The mean outweighs the residual [CLS] vector by this much, and still fits in float16.
AVERAGING_GAIN = 1000.0


def silence_dropout(module: nn.Module) -> None:
    for part in module.modules():
        if isinstance(part, nn.Dropout):
            part.p = 0.0


@torch.no_grad()
def _averaging_layer(family: Bert) -> nn.Module:
    """Zero queries and keys attend evenly, so every output is the tokens' mean, centred and of constant length."""
    layer = copy.deepcopy(family.layers[-1]).requires_grad_(False)
    for parameter in layer.parameters():
        parameter.zero_()
    for part in layer.modules():
        if isinstance(part, nn.LayerNorm):
            part.reset_parameters()
    _, _, value, output = family.linears(layer)
    nn.init.eye_(value.weight)
    nn.init.eye_(output.weight).mul_(AVERAGING_GAIN)
    silence_dropout(layer)
    return layer


def pool_in_model(model: Any, pooling: Pooling) -> Pooling:
    """Make the stock head read `pooling`, where the family allows. Gives the pooling that finds that vector now."""
    family = family_of(model)
    if isinstance(family, ModernBert):
        model.config.classifier_pooling = pooling
    elif family and family.can_average and pooling == "mean":
        family.layers.append(_averaging_layer(family))
        model.config.num_hidden_layers += 1
        return "cls"
    return pooling


def remove_averaging(model: Any) -> bool:
    """Take an earlier run's averaging layer off again. It is known by its weights, not by a flag."""
    family = family_of(model)
    if not family or not family.can_average or family.linears(family.layers[-1])[0].weight.any():
        return False
    if not all(map(torch.equal, family.layers[-1].parameters(), _averaging_layer(family).parameters())):
        return False
    del family.layers[-1]
    model.config.num_hidden_layers -= 1
    return True


def last_linear(model: Any) -> nn.Linear:
    """The layer that gives the logits."""
    model = unwrap(model)
    layers = [
        part for part in model.modules() if isinstance(part, nn.Linear) and part.out_features == model.config.num_labels
    ]
    return layers[-1]


@torch.no_grad()
def straighten_head(model: Any) -> None:
    """Fix the head's hidden layer to pass the embedding on, so that class centres can be the last layer's weights."""
    family = family_of(model)
    if family and (dense := family.head_dense):
        scale, shift = family.straight_line
        nn.init.eye_(dense.weight).mul_(scale)
        dense.bias.fill_(shift)
        dense.requires_grad_(False)
        for part in model.children():
            if part is not model.base_model:
                silence_dropout(part)
