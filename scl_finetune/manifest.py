"""What a stock checkpoint has no place for, in two small side files; and the files that SentenceTransformer reads."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load_file, save_file

from .config import FORMAT_VERSION
from .data.columns import Columns
from .data.labels import Classes
from .errors import SCLError
from .model.features import reads_last_token
from .model.load import POOLING_FILE, Checkpoint
from .options import Pooling

SETTINGS_FILE, ARRAYS_FILE = "scl.json", "scl.safetensors"


@dataclass
class Manifest:
    classes: Classes | None  # None for an encoder with no head
    columns: Columns
    pooling: Pooling
    max_length: int
    runtime: str = "torch"
    # `thresholds` for multi-label; `centres`, and `typicality` (its quantiles on validation rows) for rejection
    arrays: dict[str, np.ndarray] = field(default_factory=dict)

    def save(self, folder: Path) -> None:
        classes = self.classes and {
            "values": self.classes.values,
            "multi_label": self.classes.multi_label,
            "exact": self.classes.exact,
        }
        settings = vars(self) | {"classes": classes, "columns": asdict(self.columns), "arrays": sorted(self.arrays)}
        write_json(folder / SETTINGS_FILE, {"format_version": FORMAT_VERSION, **settings})
        if self.arrays:
            save_file(
                {name: np.ascontiguousarray(values) for name, values in self.arrays.items()}, folder / ARRAYS_FILE
            )

    @classmethod
    def load(cls, checkpoint: Checkpoint) -> "Manifest | None":
        if not (settings := checkpoint.json(SETTINGS_FILE)):
            return None
        if settings.pop("format_version") > FORMAT_VERSION:
            raise SCLError(f"{checkpoint.name} was written by a newer scl-finetune. Upgrade to read it.")
        path = checkpoint.file(ARRAYS_FILE) if settings["arrays"] else None
        if settings["arrays"] and not path:
            raise SCLError(f"{checkpoint.name} lacks {ARRAYS_FILE}. Copy the whole run folder.")
        classes = settings["classes"] and Classes(**settings["classes"])
        arrays = load_file(path) if path else {}
        return cls(
            classes,
            Columns(**settings["columns"]),
            settings["pooling"],
            settings["max_length"],
            settings["runtime"],
            arrays,
        )


def write_json(path: Path, content: Any) -> None:
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def save_for_sentence_transformers(folder: Path, model: Any, pooling: Pooling, max_length: int) -> None:
    """Without these, SentenceTransformer silently takes the mean."""
    parts = [("", "Transformer"), ("1_Pooling", "Pooling"), ("2_Normalize", "Normalize")]
    modules = [
        {"idx": at, "name": str(at), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for at, (path, kind) in enumerate(parts)
    ]
    mode = "mean_tokens" if pooling == "mean" else "lasttoken" if reads_last_token(model) else "cls_token"
    modes = {f"pooling_mode_{name}": name == mode for name in ("cls_token", "mean_tokens", "lasttoken")}
    write_json(folder / "modules.json", modules)
    write_json(folder / "sentence_bert_config.json", {"max_seq_length": max_length})
    write_json(folder / POOLING_FILE, {"word_embedding_dimension": model.config.hidden_size, **modes})


MODEL_FILES = (
    *("config.json", "model.safetensors", "model-*-of-*.safetensors", "model.safetensors.index.json", "model.onnx"),
    *("adapter_config.json", "adapter_model.safetensors", "tokenizer.json", "tokenizer_config.json", "tokenizer.model"),
    *(
        "special_tokens_map.json",
        "added_tokens.json",
        "vocab.txt",
        "vocab.json",
        "merges.txt",
        "spiece.model",
        "spm.model",
    ),
    *("sentencepiece.bpe.model", "modules.json", "sentence_bert_config.json", POOLING_FILE, SETTINGS_FILE, ARRAYS_FILE),
)


def model_files(folder: Path) -> list[Path]:
    """The files that make up the model, and no others."""
    return sorted(path for pattern in MODEL_FILES for path in folder.glob(pattern))
