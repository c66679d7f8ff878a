"""The model card. It holds labels, settings and scores, and no text of the user's data or path of their machine."""

import os
import re
from dataclasses import dataclass, field
from typing import Any

from huggingface_hub import ModelCardData

SHOWN_SETTINGS = (
    *("mode", "loss", "scl_lambda", "temperature", "reduction", "margin", "mining", "negatives", "queue_size"),
    *("momentum", "views", "pooling", "max_length", "batch_size", "learning_rate", "epochs", "max_steps", "seed"),
)
SHOWN_LABELS = 200


@dataclass
class Facts:
    base_model: str
    labels: list[str]
    settings: dict[str, Any]
    scores: dict[str, dict[str, Any]]
    pairs: bool = False
    metadata: dict[str, Any] = field(default_factory=dict)


def is_hub_name(name: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name)) and not os.path.exists(name)


def _code(value: object) -> str:
    """A code span, in which Markdown and HTML mean nothing."""
    text = " ".join(str(value).split())
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"


def _usage(repository: str, facts: Facts, is_encoder: bool) -> list[str]:
    if is_encoder:
        return [
            "from sentence_transformers import SentenceTransformer\n",
            f'model = SentenceTransformer("{repository}")',
            'print(model.encode(["Your text here"]))',
        ]
    example = '{"text": "The first text", "text_pair": "The second text"}' if facts.pairs else '"Your text here"'
    return [
        "from transformers import pipeline\n",
        f'classify = pipeline("text-classification", "{repository}", truncation=True)',
        f"print(classify({example}, top_k={min(3, len(facts.labels))}))",
    ]


def model_card(repository: str, facts: Facts) -> str:
    is_encoder = facts.settings.get("mode") == "simcse"
    base = facts.base_model if is_hub_name(facts.base_model) else None
    given = {name: value for name, value in facts.metadata.items() if value}
    tags = [given["tags"]] if isinstance(given.get("tags"), str) else given.get("tags", [])
    metadata = ModelCardData(
        base_model=base,
        library_name="sentence-transformers" if is_encoder else "transformers",
        pipeline_tag="sentence-similarity" if is_encoder else "text-classification",
        tags=["scl-finetune", "contrastive-learning", *tags],
        language=given.get("language"),
        license=given.get("license"),
        datasets=given.get("dataset_tags"),
    )
    kind = "A text encoder" if is_encoder else "A text classifier"
    data = f" on {_code(given['dataset'])}" if "dataset" in given else ""
    lines = [
        f"---\n{metadata.to_yaml()}\n---\n",
        f"# {_code(repository)}\n",
        f"{kind}, fine-tuned from {_code(base) if base else 'a local model'}{data} with scl-finetune.\n",
        "## Use\n\n```python",
        *_usage(repository, facts, is_encoder),
        "```",
    ]
    if not is_encoder:
        more = [f"- and {len(facts.labels) - SHOWN_LABELS:,} more, in config.json"] * (len(facts.labels) > SHOWN_LABELS)
        lines += ["\n## Labels\n", *(f"- {_code(label)}" for label in facts.labels[:SHOWN_LABELS]), *more]
    for split, scores in facts.scores.items():
        # The loss holds a contrastive term that grows with the batch, so readers could compare it with nothing.
        numbers = {name: value for name, value in scores.items() if isinstance(value, int | float) and name != "loss"}
        lines += [
            f"\n## Scores on the {split} rows\n",
            *(f"- {_code(name)}: {round(value, 4)}" for name, value in numbers.items()),
        ]
    settings = {name: facts.settings[name] for name in SHOWN_SETTINGS if facts.settings.get(name) is not None}
    lines += ["\n## Settings\n", *(f"- {_code(name)}: {_code(value)}" for name, value in settings.items())]
    return "\n".join(lines) + "\n"
