"""The gradient cache (Gao et al. 2021): a loss over a whole batch, with the activations of one chunk in memory."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

import torch
from torch import Tensor
from torch.utils.checkpoint import get_device_states, set_device_states

from ..model.batching import joined
from ..model.features import Features
from .views import Inputs

Encode = Callable[[Inputs], Features]


class _Dice:
    """The random state before a chunk, so that its second pass draws the same dropout."""

    def __init__(self, chunk: Inputs) -> None:
        self.kind = next(iter(chunk.values())).device.type
        self.cpu = torch.get_rng_state()
        self.devices, self.states = get_device_states(*chunk.values())

    @contextmanager
    def replayed(self) -> Iterator[None]:
        with torch.random.fork_rng(self.devices, device_type=self.kind):
            torch.set_rng_state(self.cpu)
            if self.devices:
                set_device_states(self.devices, self.states, device_type=self.kind)
            yield


def cached_loss(
    encode: Encode,
    parts: list[Inputs],
    loss_of: Callable[[Features], Tensor],
    backward: Callable[[Tensor], None],
    no_sync: Callable[[], AbstractContextManager],
) -> Tensor:
    """Back-propagates every chunk but the last. The result has the loss's value and the last chunk's gradient."""
    dice, outputs = [], []
    with torch.no_grad():
        for chunk in parts:
            dice.append(_Dice(chunk))
            outputs.append(encode(chunk))
    leaves = Features(*(part.requires_grad_() for part in joined(outputs)))
    loss = loss_of(leaves)
    sizes = [len(output.logits) for output in outputs]
    gradients = [gradient.split(sizes) for gradient in torch.autograd.grad(loss, leaves)]

    def surrogate(at: int) -> Tensor:
        with dice[at].replayed():
            embedding, logits = encode(parts[at])
        return (embedding * gradients[0][at]).sum() + (logits * gradients[1][at]).sum()

    for at in range(len(parts) - 1):
        with no_sync():
            backward(surrogate(at))
    last = surrogate(-1)
    return loss.detach() + (last - last.detach())
