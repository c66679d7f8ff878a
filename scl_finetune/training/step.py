"""One training step. Losses, views, negatives and the gradient cache are its options."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any, Self

import torch
from accelerate import Accelerator
from torch import Tensor, nn

from ..contrastive.gather import gather
from ..contrastive.negatives import Queue, follow
from ..contrastive.pairs import Batch, Pairs, extend, relate, selection, separation, unit, within
from ..errors import SCLError, log
from ..model.batching import chunks, joined
from ..model.families import family_of, unwrap
from ..model.features import Features, features, why_padded
from ..model.graphs import Graphs
from ..model.load import length_limit
from ..model.walk import modules_of, weights_of
from ..options import Objective
from . import gradcache
from .augment import edited, make_edit
from .objective import contrastive_loss
from .optimizer import InputMeans, Start
from .views import TEXTS_A_ROW, Inputs, Views, make_views, view_count


class Encoder(nn.Module):
    """What accelerate and DDP wrap in place of the user's model, which thus stays as it is."""

    def __init__(
        self, model: nn.Module, projection: nn.Module | None, objective: Objective, graphs: Graphs | None = None
    ) -> None:
        super().__init__()
        self.model, self.projection, self.objective, self.graphs = model, projection, objective, graphs

    def forward(self, inputs: Inputs) -> Features:
        graphs = self.graphs if self.training and torch.is_grad_enabled() else None
        embedding, logits = features(self.model, inputs, self.objective.pooling, self.objective.packing, graphs)
        return Features(self.projection(embedding).float() if self.projection and self.training else embedding, logits)

    def train(self, mode: bool = True) -> Self:
        """Trainer calls this every step, and looking costs far less than setting."""
        is_set = self.graphs and all(module.training == mode for module in modules_of(self))
        return self if is_set else super().train(mode)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Gradients stay in place: graphs write there, and on a CPU a new one each step costs many page faults."""
        on_cpu = self.objective.packing and family_of(self.model) and unwrap(self.model).device.type == "cpu"
        if not (on_cpu or self.graphs):
            return super().zero_grad(set_to_none)
        kept = []
        for parameter in weights_of(self):
            if not parameter.requires_grad:
                parameter.grad = None
            elif parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            else:
                kept.append(parameter.grad)
        if kept:
            torch._foreach_zero_(kept)


class Step:
    def __init__(
        self, encoder: Encoder, accelerator: Accelerator, tokenizer: Any, label_loss: Callable[[Tensor, Tensor], Tensor]
    ) -> None:
        self.encoder, self.accelerator, self.tokenizer, self.label_loss = encoder, accelerator, tokenizer, label_loss
        self.objective = encoder.objective
        self.edit = make_edit(self.objective.augment, tokenizer)
        self.queue: Queue | None = None
        self.key_encoder: Encoder | None = None
        self.start: Start | None = None
        self.input_means: InputMeans | None = None
        self.parts: dict[str, Tensor] = {}
        self.paths_logged: set[str | None] = set()

    def start_training(self, rows: int | None) -> None:
        if size := self.objective.queue_size:
            self.queue = Queue(min(size, rows or size))
        if self.objective.negatives == "moco":
            self.key_encoder = copy.deepcopy(self.encoder).requires_grad_(False).train()
        if self.objective.decay_to_start:
            self.start = Start(unwrap(self.encoder.model))
        if self.objective.shared_gradient != 1:
            self.input_means = InputMeans(unwrap(self.encoder.model))

    def _changed(self, inputs: Inputs) -> Inputs:
        if self.edit is None:
            return inputs
        return edited(inputs, self.edit, self.tokenizer, length_limit(unwrap(self.encoder.model), self.tokenizer))

    def _views(self, batch: dict[str, Any], training: bool) -> Views:
        inputs = {name: values for name, values in batch.items() if name not in ("labels", TEXTS_A_ROW)}
        labels, texts_a_row = batch.get("labels"), batch.get(TEXTS_A_ROW, 1)
        if self.objective.mode == "simcse":
            labels = None
        elif labels is not None and labels.ndim > 1:
            labels = labels.squeeze(1)
        elif labels is None and training:
            raise SCLError('The batch has no labels. Name the column "label" or "labels", or set mode="simcse".')
        if self.objective.mining == "given" and texts_a_row < 3:
            raise SCLError('mining="given" needs rows with positive_input_ids and negative_input_ids.')
        count = view_count(self.objective, texts_a_row) if training or self.objective.mode == "simcse" else 1
        change = self._changed if training else dict
        return make_views(
            inputs, labels, texts_a_row, count, change, getattr(self.tokenizer, "pad_token_id", None) or 0
        )

    def _log_path(self, inputs: Inputs) -> None:
        reason = why_padded(self.encoder.model, inputs) if self.objective.packing else "packing is off"
        if reason not in self.paths_logged and self.accelerator.is_main_process:
            log.info(
                f"Using the stock, padded path: {reason}." if reason else "Using the packed path, which skips padding."
            )
        self.paths_logged.add(reason)

    @torch.no_grad()
    def _without_gradient(self, encoder: Encoder, inputs: Inputs) -> Features:
        with self.accelerator.autocast():
            return joined(map(encoder, chunks(inputs, self.objective.chunk_size)))

    def _pairs(self, queries: Batch, is_first: Tensor, keys: Batch | None, stored: Batch | None) -> Pairs:
        pairs = within(queries) if keys is None else relate(queries, keys)
        if stored is not None:
            pairs = extend(pairs, queries, stored)
        if self.objective.mining == "given":
            own_negative = ~queries.labels[:, None] == queries.labels
            pairs = pairs._replace(positive=pairs.positive * is_first[:, None], negative=pairs.negative & own_negative)
        elif self.objective.mode == "simcse":
            pairs = pairs._replace(positive=pairs.positive * (queries.labels >= 0)[:, None])
        return pairs

    def _labelled(self, labels: Tensor) -> Tensor | slice:
        """Rows labelled -100, or -1 in a hidden test split, take no part."""
        by_number = self.objective.mode == "supervised" and labels.ndim == 1 and not labels.is_floating_point()
        return selection(labels >= 0) if by_number else slice(None)

    def _mix(
        self, queries: Batch, logits: Tensor, is_first: Tensor, keys: Batch | None = None, stored: Batch | None = None
    ) -> Tensor:
        keep = self._labelled(queries.labels)
        queries = queries.rows(keep)
        pairs = self._pairs(queries, is_first[keep], keys, stored)
        scl = contrastive_loss(pairs, self.objective)
        self.parts = {"scl_loss": scl.detach(), "separation": separation(pairs)}
        if self.objective.mode == "simcse":
            return scl + 0 * logits.sum()  # DDP waits for a gradient from every parameter
        ce = self.label_loss(logits[keep], queries.labels)
        self.parts["ce_loss"] = ce.detach()
        return (1 - self.objective.scl_lambda) * ce + self.objective.scl_lambda * scl

    def evaluate(self, batch: dict[str, Any]) -> tuple[Tensor | None, Tensor]:
        """The loss on this batch alone, and the logits or, under SimCSE, the embeddings."""
        views = self._views(batch, training=False)
        self._log_path(views.inputs)
        embedding, logits = self._without_gradient(self.encoder.eval(), views.inputs)
        simcse = self.objective.mode == "simcse"
        scored = simcse or batch.get("labels") is not None
        loss = self._mix(Batch(embedding, views.labels, views.ids), logits, views.is_first) if scored else None
        return loss, unit(embedding[views.is_first]) if simcse else logits

    def train(self, wrapped: nn.Module, batch: dict[str, Any], number: int, accumulation: int) -> tuple[Tensor, Tensor]:
        """The loss on the batch of all processes, and this process's logits."""
        views = self._views(batch, training=True)
        self._log_path(views.inputs)
        if self.input_means and not self.input_means.measured:
            forward = partial(self._without_gradient, self.encoder, views.inputs)
            self.input_means.measure(forward, partial(self.accelerator.reduce, reduction="mean"))
        keys = None
        if self.key_encoder is not None:
            others = views if views.is_first.all() else views.rows(~views.is_first)
            embedding = self._without_gradient(self.key_encoder, others.inputs).embedding
            keys = Batch(*map(gather, (embedding, others.labels, others.ids)))
            keys, views = keys.rows(self._labelled(keys.labels)), views.rows(views.is_first)
        own_logits, rows = [], int(views.is_first.sum())

        def loss_of(outputs: Features) -> Tensor:
            own_logits.append(outputs.logits[:rows])
            queries = Batch(*map(gather, (outputs.embedding, views.labels, views.ids)))
            is_first = gather(views.is_first.long()).bool()
            stored = self.queue.draw(self.objective.queue_sample, number) if self.queue else None
            loss = self._mix(queries, gather(outputs.logits), is_first, keys, stored)
            if self.queue:
                fresh = queries.rows(is_first) if keys is None else keys
                self.queue.push(fresh.rows(self._labelled(fresh.labels)))
            return loss

        parts = chunks(views.inputs, self.objective.chunk_size)
        if len(parts) == 1:
            return loss_of(wrapped(parts[0])), own_logits[0]
        no_sync = partial(self.accelerator.no_sync, wrapped)
        loss = gradcache.cached_loss(
            wrapped, parts, loss_of, lambda part: self.accelerator.backward(part / accumulation), no_sync
        )
        return loss, own_logits[0]

    def after_update(self, learning_rate: float) -> None:
        if self.start:
            self.start.pull(learning_rate * self.objective.decay_to_start)
        if self.key_encoder is not None and self.objective.momentum is not None:
            follow(self.key_encoder, self.encoder, self.objective.momentum)

    def _own_weights(self) -> dict[str, Tensor]:
        """What a checkpoint needs beside the model."""
        weights = dict(self.encoder.projection.named_parameters("projection")) if self.encoder.projection else {}
        if self.key_encoder is not None:
            pairs = zip(self.key_encoder.named_parameters("key"), self.encoder.parameters(), strict=True)
            weights |= {name: key for (name, key), query in pairs if query.requires_grad}
        noted = (self.start.weights if self.start else {}) | (self.input_means.means if self.input_means else {})
        return {name: weight.data for name, weight in weights.items()} | noted

    def state(self) -> dict[str, Tensor]:
        queue = self.queue.state() if self.queue else {}
        return self._own_weights() | {f"queue.{name}": values.contiguous() for name, values in queue.items()}

    def restore(self, state: dict[str, Tensor]) -> None:
        weights = self._own_weights()
        queue = {name.removeprefix("queue."): values for name, values in state.items() if name.startswith("queue.")}
        if weights.keys() - state.keys() or bool(queue) != bool(self.queue):
            raise SCLError(
                "The checkpoint was made with other `negatives`, `projection`, `decay_to_start` or `shared_gradient`. "
                "Resume with the same ones."
            )
        for name, weight in weights.items():
            weight.copy_(state[name])
        if self.input_means:
            self.input_means.measured = True
        if self.queue:
            self.queue.restore({name: values.to(self.accelerator.device) for name, values in queue.items()})
