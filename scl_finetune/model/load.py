"""A model's name or folder becomes a float32 classifier and its tokenizer."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.utils import cached_file
from transformers.utils import logging as transformers_logging

from ..errors import SCLError, first_line, require
from ..network import hub_has
from ..options import Pooling
from ..storage import writing
from .families import family_of
from .surgery import last_linear

POOLING_FILE = "1_Pooling/config.json"


@contextmanager
def quietly() -> Iterator[None]:
    """Without transformers' progress bars, and its report that a new head is new."""
    verbosity, bars = transformers_logging.get_verbosity(), transformers_logging.is_progress_bar_enabled()
    transformers_logging.set_verbosity_error()
    transformers_logging.disable_progress_bar()
    try:
        yield
    finally:
        transformers_logging.set_verbosity(verbosity)
        if bars:
            transformers_logging.enable_progress_bar()


class Checkpoint:
    """A model on the Hub or in a folder."""

    def __init__(self, name: str | Path, trust_remote_code: bool = False) -> None:
        self.name = str(name)
        local = Path(name).is_dir()
        if local and not (Path(name) / "config.json").is_file():
            raise SCLError(f"{name} has no config.json. Give a model's folder, or a run that has finished.")
        self.offline = local or not hub_has(self.name, "model")
        self.trust_remote_code = trust_remote_code

    def file(self, name: str) -> Path | None:
        path = cached_file(
            self.name,
            name,
            local_files_only=self.offline,
            _raise_exceptions_for_missing_entries=False,
            _raise_exceptions_for_connection_errors=False,
        )
        return Path(path) if path else None

    @property
    def folder(self) -> Path:
        """A Hub model's is in the cache."""
        config = self.file("config.json")
        return config.parent if config else Path(self.name)

    def json(self, name: str) -> dict[str, Any]:
        path = self.file(name)
        try:
            return json.loads(path.read_bytes()) if path else {}
        except ValueError as error:
            raise SCLError(f"{name} of {self.name} is damaged: {error}. Copy or fetch it again.") from error

    def _load(self, loader: Any, **settings: Any) -> Any:
        try:
            with quietly():
                return loader.from_pretrained(
                    self.name, local_files_only=self.offline, trust_remote_code=self.trust_remote_code, **settings
                )
        except Exception as error:  # transformers raises OSError, ValueError, KeyError and its libraries' own types
            if "trust_remote_code" in str(error):
                raise SCLError(
                    f"{self.name} comes with its own code. If you trust it, add --trust-remote-code."
                ) from error
            raise SCLError(f"Cannot load {self.name} as a text classifier: {first_line(error)}") from error

    def tokenizer(self) -> Any:
        tokenizer = self._load(transformers.AutoTokenizer)
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            raise SCLError(f"{self.name} has no tokenizer files. Save the tokenizer into the same folder.")
        if tokenizer.pad_token is None:
            tokenizer.pad_token = tokenizer.eos_token
        return tokenizer

    def config(self) -> Any:
        return self._load(transformers.AutoConfig)

    def classifier(self, config: Any, pad_token_id: int) -> tuple[Any, bool]:
        """The model, and whether its head came with it."""
        if config.pad_token_id is None:
            config.pad_token_id = pad_token_id
        model, info = self._load(
            transformers.AutoModelForSequenceClassification,
            config=config,
            dtype=torch.float32,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            use_kernels=False,  # or on a GPU transformers runs code from the Hub, and fails without a network
        )
        new = {*info["missing_keys"], *(name for name, *_ in info["mismatched_keys"])}
        if lost := sorted(
            name for name in new if name.startswith(f"{model.base_model_prefix}.") and "pooler" not in name
        ):
            raise SCLError(
                f"{self.name} lacks {len(lost)} of the encoder's weights, such as {lost[0]}. Fetch it again."
            )
        if getattr(config, "summary_type", None) == "last":
            raise SCLError(f"{self.name} needs padding on the left, which the command does not do. Use SCLTrainer.")
        return model, not new

    def new_classifier(self, labels: list[str], multi_label: bool, pad_token_id: int) -> Any:
        """A classifier for `labels`. A head that it came with is kept only for the same names, and matched by name."""
        config = self.config()
        old_order = {name: number for number, name in config.id2label.items()}
        config.id2label = dict(enumerate(labels))
        config.label2id = {name: number for number, name in enumerate(labels)}
        config.problem_type = "multi_label_classification" if multi_label else "single_label_classification"
        model, had_head = self.classifier(config, pad_token_id)
        head = last_linear(model)
        if had_head and old_order.keys() == set(labels):
            for parameter in head.parameters():
                parameter.data = parameter.data[[old_order[name] for name in labels]]
        elif had_head:
            head.reset_parameters()
        return model

    def own_pooling(self) -> Pooling | None:
        """How a sentence encoder was trained to pool. None for a plain model."""
        settings = self.json(POOLING_FILE)
        if not settings:
            return None
        return "mean" if settings.get("pooling_mode_mean_tokens") or settings.get("pooling_mode") == "mean" else "cls"


def save_pretrained(model: Any, tokenizer: Any, folder: str | Path, state_dict: dict | None = None) -> None:
    # In its original format bert-base-uncased names LayerNorm weights gamma and beta, which Trainer skips on loading.
    modern_names = {"save_original_format": False} if isinstance(model, transformers.PreTrainedModel) else {}
    with writing(folder), quietly():
        model.save_pretrained(folder, state_dict=state_dict, **modern_names)
        if tokenizer is not None:
            tokenizer.save_pretrained(folder)


def length_limit(model: Any, tokenizer: Any) -> int:
    """The most tokens that the model takes. RoBERTa's table has 514 positions, of which the first two are padding's."""
    positions = getattr(model.config, "max_position_embeddings", None) or tokenizer.model_max_length
    padding = getattr(getattr(model.base_model, "embeddings", None), "padding_idx", None)
    return positions if padding is None else positions - padding - 1


def default_length(checkpoint: Checkpoint, model: Any, tokenizer: Any) -> int:
    """What a sentence encoder was trained for, else the model's limit up to 512."""
    own = checkpoint.json("sentence_bert_config.json").get("max_seq_length") or min(tokenizer.model_max_length, 512)
    return min(own, length_limit(model, tokenizer))


def add_lora(model: Any, rank: int) -> Any:
    peft = require("peft", "lora")
    family = family_of(model)
    encoder = set((family.layers if family else model.base_model).modules())
    linear = torch.nn.Linear | transformers.pytorch_utils.Conv1D
    targets = [
        name
        for name, part in model.named_modules()
        if part in encoder and isinstance(part, linear) and part.weight.requires_grad
    ]
    fixed = [name for name, parameter in model.named_parameters() if not parameter.requires_grad]
    config = peft.LoraConfig(task_type="SEQ_CLS", r=rank, lora_alpha=2 * rank, target_modules=targets)
    adapted = peft.get_peft_model(model, config)
    for name, parameter in model.named_parameters():
        # peft trains a copy of the whole head, also of its parts that were fixed.
        if name.replace(".modules_to_save.default", "") in fixed:
            parameter.requires_grad_(False)
    return adapted
