"""Checkpoints that are complete or ignored, and uploads that hold the model alone."""

import json
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import Trainer
from transformers.trainer import TRAINER_STATE_NAME

from ..errors import SCLError, log
from ..hub.card import Facts
from ..hub.upload import open_repository, upload
from ..model.families import unwrap
from ..model.load import save_pretrained
from ..record import checkpoints
from ..storage import flush, remove, writing
from .monitor import diverged
from .rows import holds_pairs

EXTRA_STATE = "contrastive.safetensors"


def is_complete(checkpoint: Path) -> bool:
    """The trainer's state is written last, once all else is on the disk."""
    try:
        json.loads((checkpoint / TRAINER_STATE_NAME).read_bytes())
    except (OSError, ValueError):
        return False
    return any(checkpoint.glob("*model*.safetensors"))


def last_complete(folder: str | Path) -> Path | None:
    return next(filter(is_complete, reversed(checkpoints(folder))), None)


class SafeTrainer(Trainer):
    """Trainer's saving, resuming and pushing, mended. A subclass says what else a checkpoint holds."""

    def extra_state(self) -> dict[str, Tensor]:
        raise NotImplementedError

    def restore_extra_state(self, state: dict[str, Tensor]) -> None:
        raise NotImplementedError

    def card_settings(self) -> dict[str, Any]:
        raise NotImplementedError

    @property
    def any_tokenizer(self) -> Any:
        return self.processing_class or getattr(self.data_collator, "tokenizer", None)

    def train(self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any) -> Any:
        if resume_from_checkpoint is True:
            if (last := last_complete(str(self.args.output_dir))) is None:
                raise SCLError(f"{self.args.output_dir} holds no complete checkpoint. Train without resuming.")
            resume_from_checkpoint = str(last)
        elif resume_from_checkpoint and not is_complete(Path(resume_from_checkpoint)):
            raise SCLError(
                f"{resume_from_checkpoint} is not a complete checkpoint. Pass True for the last complete one."
            )
        return super().train(resume_from_checkpoint, *args, **kwargs)

    def _init_training_state(self, *args: Any, **kwargs: Any) -> Any:
        progress = super()._init_training_state(*args, **kwargs)
        # The state names the best checkpoint by a path, which is wrong once the folder has moved.
        best = Path(str(self.args.output_dir), f"checkpoint-{self.state.best_global_step}")
        if self.state.best_model_checkpoint is None and is_complete(best):
            self.state.best_model_checkpoint = str(best)
        return progress

    def _run_epoch(self, *args: Any, **kwargs: Any) -> None:
        # Resumed from its last step, Trainer would take one more.
        if self.state.global_step < self.state.max_steps:
            super()._run_epoch(*args, **kwargs)

    def check_weights(self) -> None:
        if not all(parameter.detach().float().sum().isfinite() for parameter in self.model.parameters()):
            raise diverged(self.state.global_step)

    def _save(self, output_dir: str | None = None, state_dict: dict | None = None) -> None:
        """Without Trainer's training_args.bin, a pickle that holds the Hub token."""
        self.check_weights()
        if self.args.should_save:
            save_pretrained(self.model, self.any_tokenizer, output_dir or str(self.args.output_dir), state_dict)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        folder = Path(self._get_output_dir(trial), f"checkpoint-{self.state.global_step}")
        try:
            with writing(folder):
                if self.args.should_save:
                    (folder / TRAINER_STATE_NAME).unlink(missing_ok=True)
                super()._save_checkpoint(model, trial)
        except SCLError:
            if self.args.should_save and folder.is_dir() and not is_complete(folder):
                remove(folder)
            raise

    def _save_rng_state(self, output_dir: str) -> None:
        """Trainer's last write before the state file."""
        super()._save_rng_state(output_dir)
        self.accelerator.wait_for_everyone()
        if self.args.should_save:
            if state := self.extra_state():
                save_file(state, Path(output_dir, EXTRA_STATE))
            flush(Path(output_dir))

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        super()._load_optimizer_and_scheduler(checkpoint)
        if checkpoint:
            path = Path(checkpoint, EXTRA_STATE)
            self.restore_extra_state(load_file(path) if path.exists() else {})

    def _load_best_model(self) -> None:
        self.accelerator.wait_for_everyone()
        super()._load_best_model()

    def init_hf_repo(self, token: str | None = None, private: bool | None = None) -> None:
        if self.is_world_process_zero():
            name = self.args.hub_model_id or Path(str(self.args.output_dir)).absolute().name
            public = (self.args.hub_private_repo if private is None else private) is False
            self.repository = open_repository(name, public, token or self.args.hub_token)
            self.hub_model_id = self.repository.name

    def _upload(
        self, folder: str, message: str | None, token: str | None = None, revision: str | None = None, **metadata: Any
    ) -> Any:
        self.callback_handler.on_push_begin(self.args, self.state, self.control)
        config = unwrap(self.model).config
        evaluations = [entry for entry in self.state.log_history if any(key.startswith("eval_") for key in entry)]
        if self.args.load_best_model_at_end and not self.is_in_train:
            evaluations = [
                entry for entry in evaluations if entry["step"] == self.state.best_global_step
            ] or evaluations
        last = evaluations[-1] if evaluations else {}
        speeds = ("runtime", "per_second", "_time")
        scores = {
            key.removeprefix("eval_"): value
            for key, value in last.items()
            if key.startswith("eval_") and not key.endswith(speeds)
        }
        facts = Facts(
            config.name_or_path,
            list(config.id2label.values()),
            self.card_settings(),
            {"validation": scores} if scores else {},
            holds_pairs(self.train_dataset, self.any_tokenizer),
            metadata,
        )
        return upload(
            Path(folder),
            self.repository,
            facts,
            message,
            token or self.args.hub_token,
            revision or self.args.hub_revision,
        )

    def push_to_hub(
        self,
        commit_message: str | None = "End of training",
        blocking: bool = True,
        token: str | None = None,
        revision: str | None = None,
        private: bool | None = None,
        **kwargs: Any,
    ) -> Any:
        """Upload the model, its tokenizer and a card. The repository is private unless `private` is False."""
        if not hasattr(self, "repository"):
            self.init_hf_repo(token, private)
        self.save_model(_internal_call=True)
        if not self.is_world_process_zero():
            return None
        details = (str(self.args.output_dir), commit_message, token, revision)
        return self._upload(*details, **kwargs) if blocking else HfApi().run_as_future(self._upload, *details, **kwargs)

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        if self.is_world_process_zero() and self.args.hub_strategy != "end":
            try:
                self._upload(checkpoint_folder, f"Training in progress, step {self.state.global_step}")
            except SCLError as error:
                log.warning(f"{error} Training goes on.")
