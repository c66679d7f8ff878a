"""A model's modules and weights, several times faster than torch lists them: a GPU's step waits for each such walk."""

from torch import nn


def modules_of(model: nn.Module) -> list[nn.Module]:
    modules = [model]
    for module in modules:
        if module._modules:
            modules += [child for child in module._modules.values() if child is not None]
    return modules


def weights_of(model: nn.Module) -> list[nn.Parameter]:
    """Each once, tied or not."""
    weights = (weight for module in modules_of(model) for weight in module._parameters.values())
    return list({id(weight): weight for weight in weights if weight is not None}.values())
