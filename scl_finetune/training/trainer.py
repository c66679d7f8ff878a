"""SCLTrainer: Trainer with the contrastive step in place of the model's own loss."""

from contextlib import nullcontext
from dataclasses import fields
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import TrainerCallback
from transformers.modeling_outputs import SequenceClassifierOutput

from ..data.labels import class_sizes, strata
from ..errors import SCLError, log
from ..manifest import save_for_sentence_transformers
from ..model.families import family_of, unwrap
from ..model.graphs import Graphs
from ..model.load import length_limit
from ..model.surgery import last_linear
from ..options import Objective
from .arguments import objective_of
from .augment import some_dropout
from .checkpoints import SafeTrainer
from .monitor import Monitor, diverged
from .objective import class_weights, is_regression, label_loss
from .optimizer import can_clip_in_step, clip_in_step, end_clipping, give_own_rate
from .rows import Rows, labels_of, texts_a_row
from .sampler import ClassAwareSampler, chance_of_positive
from .step import Encoder, Step
from .views import EXTRA_COLUMNS, StackingCollator, differ_by_dropout

# The sampler `auto` is class-aware when a random batch gives fewer anchors than this a positive.
ENOUGH_POSITIVES = 0.9


class _AfterUpdate(TrainerCallback):
    """Follows each update, unless fp16 overflowed: fused AdamW shows that only by a drop in the loss scale."""

    def __init__(self, step: Step) -> None:
        self.step = step

    def _scale(self) -> float:
        scaler = self.step.accelerator.scaler
        return scaler.get_scale() if scaler and (self.step.key_encoder or self.step.start) else 1.0

    def on_pre_optimizer_step(self, *_: Any, **__: Any) -> None:
        self.scale_before = self._scale()

    def on_optimizer_step(self, *_: Any, optimizer: Any, **__: Any) -> None:
        if self._scale() >= self.scale_before:
            self.step.after_update(float(optimizer.param_groups[0]["lr"]))


class SCLTrainer(SafeTrainer):
    """A drop-in `Trainer` for sequence classifiers that trains with (1−λ)·CE + λ·SCL, and skips padding."""

    loss_is_scaled_for_ga = False
    data_collator: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.is_fsdp_enabled or self.is_deepspeed_enabled:
            raise SCLError("SCLTrainer does not support FSDP or DeepSpeed. Use torchrun or accelerate launch with DDP.")
        for spec in fields(Objective):
            setattr(self.args, spec.name, getattr(self.args, spec.name, spec.default))
        self.projection: nn.Module | None = None
        self.train_labels: np.ndarray | None = None
        self.class_weights: Tensor | None = None
        self.monitor = Monitor()
        self._prepare_step()

    def _prepare_step(self) -> None:
        objective, config = objective_of(self.args), unwrap(self.model).config
        if (
            objective.mode == "supervised"
            and objective.scl_lambda
            and is_regression(config.num_labels, config.problem_type)
        ):
            raise SCLError("The contrastive term needs classes, and this model predicts a score. Set scl_lambda=0.")
        objective.packing &= not self.args.torch_compile  # each new layout would compile again
        if not objective.projection:
            self.projection = None
        elif self.projection is None or self.optimizer is None:
            if self.optimizer is not None:
                raise SCLError(
                    "Your optimizer cannot hold the projection head. Leave out `optimizers`, or set projection=False."
                )
            with torch.random.fork_rng([]):
                torch.manual_seed(self.args.seed)
                dense = nn.Linear(config.hidden_size, config.hidden_size)
                nn.init.normal_(dense.weight, std=0.02)
                nn.init.zeros_(dense.bias)
            self.projection = nn.Sequential(dense, nn.Tanh()).to(self.args.device)
        self.scl = objective
        self.step = Step(
            Encoder(self.model, self.projection, objective), self.accelerator, self.any_tokenizer, self._label_loss
        )
        self.flops_a_token = 6 * unwrap(self.model).num_parameters(exclude_embeddings=True)

    def _label_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        if self.compute_loss_func is not None:
            return self.compute_loss_func(
                SequenceClassifierOutput(logits=logits), labels, num_items_in_batch=len(labels)
            )
        problem_type = unwrap(self.model).config.problem_type
        return label_loss(logits, labels, self.class_weights, self.args.label_smoothing_factor, problem_type)

    def _read_labels(self) -> None:
        config = unwrap(self.model).config
        has_classes = self.scl.mode == "supervised" and not is_regression(config.num_labels, config.problem_type)
        labels = self.train_labels = labels_of(self.train_dataset) if has_classes else None
        if labels is not None and labels.ndim == 1 and labels.max() >= config.num_labels:
            raise SCLError(
                f"The labels go up to {labels.max()}, but the model has {config.num_labels} classes. "
                "Number them from 0, or raise num_labels."
            )
        if labels is not None:
            sizes = class_sizes(labels, config.num_labels)
            self.class_weights = class_weights(sizes, len(labels), self.scl.class_weights, labels.ndim > 1)
        elif self.scl.class_weights != "none" or self.scl.sampler == "class-aware":
            raise SCLError(
                "Class weights and the class-aware sampler need a data set with a length and a label column."
            )

    def _inner_training_loop(self, batch_size: int | None = None, *args: Any, **kwargs: Any) -> Any:
        # Here and not in train(), since model_init and a search's trial have now had their say.
        self._prepare_step()
        self._read_labels()
        self.monitor = Monitor()
        self.step.start_training(len(self.train_dataset) if hasattr(self.train_dataset, "__len__") else None)
        texts = texts_a_row(self.train_dataset) if self.scl.mode == "simcse" else 1
        encoders = nn.ModuleList(
            unwrap(each.model).base_model for each in (self.step.encoder, self.step.key_encoder) if each
        )
        callback = _AfterUpdate(self.step)
        self.add_callback(callback)
        try:
            with some_dropout(encoders) if differ_by_dropout(self.scl, texts) else nullcontext():
                result = super()._inner_training_loop(batch_size, *args, **kwargs)
        finally:
            self.remove_callback(callback)
            self.model.zero_grad()
            end_clipping(getattr(self.optimizer, "optimizer", None))
        self.check_weights()
        return result

    def check_weights(self) -> None:
        try:
            super().check_weights()
        except SCLError:
            raise diverged(self.monitor.bad_since or self.state.global_step) from None

    def _wrap_model(self, model: nn.Module, training: bool = True, dataloader: Any = None) -> nn.Module:
        if not training:
            return self.step.encoder
        if self.args.n_gpu > 1:
            log.info("Training on one GPU. To use them all, start with torchrun or accelerate launch.")
        # A fresh wrapper, because accelerate binds autocast into its forward.
        graphs = Graphs(self.args.device) if self._can_use_graphs() else None
        return self.accelerator.prepare_model(Encoder(self.model, self.projection, self.scl, graphs))

    def _can_use_graphs(self) -> bool:
        """They need one backward pass straight after each forward pass, and DDP would not see their gradients."""
        steps_are_ours = all(
            getattr(getattr(self, name), "__func__", None) is getattr(SCLTrainer, name)
            for name in ("compute_loss", "training_step")
        )
        wanted = self.scl.cuda_graphs and self.scl.packing and family_of(self.model) is not None
        one_gpu = self.args.device.type == "cuda" and self.args.world_size == 1
        return wanted and one_gpu and steps_are_ours and not self.scl.chunk_size

    def create_optimizer(self, model: Any = None) -> torch.optim.Optimizer:
        is_new = self.optimizer is None
        optimizer = super().create_optimizer(self.step.encoder if self.projection else model)
        if is_new and self.scl.head_learning_rate is not None:
            give_own_rate(optimizer, last_linear(self.model), self.scl.head_learning_rate)
        if is_new and self.scl.embedding_learning_rate is not None:
            give_own_rate(optimizer, unwrap(self.model).get_input_embeddings(), self.scl.embedding_learning_rate)
        return optimizer

    def _set_signature_columns_if_needed(self) -> None:
        super()._set_signature_columns_if_needed()
        self._signature_columns = list(dict.fromkeys([*self._signature_columns, *EXTRA_COLUMNS]))  # type: ignore[has-type]

    def _get_dataloader(self, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        collator = self.data_collator
        if self.scl.mode == "simcse" and not isinstance(dataset, Rows):
            self.data_collator = StackingCollator(collator)
        try:
            return super()._get_dataloader(dataset, *args, **kwargs)
        finally:
            self.data_collator = collator

    def _get_train_sampler(self, train_dataset: Any = None) -> Any:
        labels, batch_size, choice = self.train_labels, self._train_batch_size, self.scl.sampler
        if labels is not None and choice == "auto" and self.args.train_sampling_strategy == "random":
            joined = batch_size * self.args.world_size
            choice = (
                "class-aware" if labels.ndim == 1 and chance_of_positive(labels, joined) < ENOUGH_POSITIVES else choice
            )
        if labels is None or choice != "class-aware":
            return super()._get_train_sampler(train_dataset)
        seed = self.args.seed if self.args.data_seed is None else self.args.data_seed
        return ClassAwareSampler(strata(labels), batch_size, seed)

    def _run_epoch(self, *args: Any, **kwargs: Any) -> None:
        # After a resume on several processes, Trainer's own set_epoch does not get through the wrappers.
        sampler = kwargs["train_dataloader"].batch_sampler
        while hasattr(sampler, "batch_sampler"):
            sampler = sampler.batch_sampler
        if hasattr(getattr(sampler, "sampler", None), "set_epoch"):
            sampler.sampler.set_epoch(kwargs["epoch"])
        super()._run_epoch(*args, **kwargs)

    def compute_loss(
        self, model: nn.Module, inputs: dict[str, Any], return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        if model.training and torch.is_grad_enabled():
            encoder = self.step.encoder.train() if model is self.model else model
            accumulation = getattr(self, "current_gradient_accumulation_steps", 1)
            loss, outputs = self.step.train(encoder, inputs, self.state.global_step, accumulation)
            self.monitor.record(loss.detach(), self.step.parts, self.state.global_step + 1)
        else:
            loss, outputs = self.step.evaluate(inputs)  # type: ignore[assignment]
        return (loss, SequenceClassifierOutput(loss=loss, logits=outputs)) if return_outputs else loss

    def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        loss = super().training_step(*args, **kwargs)
        if self.step.input_means and self.accelerator.sync_gradients:
            self.step.input_means.scale_shared_gradient(self.scl.shared_gradient)
        return loss

    def prediction_step(
        self, model: nn.Module, inputs: dict[str, Any], prediction_loss_only: bool, ignore_keys: Any = None
    ) -> Any:
        inputs = self._prepare_inputs(inputs)
        if self.step.encoder.model is not self.model:
            self._prepare_step()
        with torch.no_grad():
            loss, outputs = self.compute_loss(model, inputs, return_outputs=True)
        return (loss, None, None) if prediction_loss_only else (loss, outputs.logits, inputs.get("labels"))

    def _clip_grad_norm(self, model: nn.Module) -> Any:
        optimizer = getattr(self.optimizer, "optimizer", None)
        if self.accelerator.scaler is None and can_clip_in_step(optimizer):
            return clip_in_step(optimizer, model, self.args.max_grad_norm)
        return super()._clip_grad_norm(model)

    def floating_point_ops(self, inputs: dict[str, Any]) -> int:
        return self.flops_a_token * inputs["input_ids"].numel() if "input_ids" in inputs else 0

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs:
            means = self.monitor.means()
            logs = logs | means
            settled = max(self.args.get_warmup_steps(self.state.max_steps), self.state.max_steps / 2, 20)
            if self.state.global_step > settled and self.scl.scl_lambda:
                self.monitor.check_separation(means, self.state.global_step)
        super().log(logs, start_time)

    def hyperparameter_search(
        self,
        hp_space: Any = None,
        compute_objective: Any = None,
        n_trials: int = 20,
        direction: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """By default it follows `metric_for_best_model`, else maximises your metrics or minimises the loss."""
        best = self.args.metric_for_best_model
        higher = compute_objective is None and (
            self.args.greater_is_better if best else self.compute_metrics is not None
        )
        if compute_objective is None and best:
            compute_objective = itemgetter(best if best.startswith("eval_") else f"eval_{best}")
        direction = direction or ("maximize" if higher else "minimize")
        return super().hyperparameter_search(hp_space, compute_objective, n_trials, direction, *args, **kwargs)

    def _save(self, output_dir: str | None = None, state_dict: dict | None = None) -> None:
        super()._save(output_dir, state_dict)
        if self.args.should_save and (tokenizer := self.any_tokenizer) and unwrap(self.model) is self.model:
            length = min(tokenizer.model_max_length, length_limit(self.model, tokenizer))
            save_for_sentence_transformers(
                Path(output_dir or self.args.output_dir), self.model, self.scl.pooling, length
            )

    def extra_state(self) -> dict[str, Tensor]:
        return self.step.state()

    def restore_extra_state(self, state: dict[str, Tensor]) -> None:
        self.step.restore(state)

    def card_settings(self) -> dict[str, Any]:
        schedule = {"batch_size": self.args.train_batch_size, "max_steps": self.state.global_step}
        return vars(self.scl) | schedule | {"learning_rate": self.args.learning_rate, "seed": self.args.seed}
