"""Fine-tune text encoders with cross-entropy plus a supervised contrastive loss."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .errors import SCLError as SCLError

if TYPE_CHECKING:
    from .contrastive.losses import infonce_loss as infonce_loss
    from .contrastive.losses import supcon_in_loss as supcon_in_loss
    from .contrastive.losses import supcon_loss as supcon_loss
    from .contrastive.losses import triplet_loss as triplet_loss
    from .estimator import SCLClassifier as SCLClassifier
    from .experiments.audit import audit as audit
    from .experiments.compare import compare as compare
    from .experiments.sweep import sweep as sweep
    from .hub.upload import push as push
    from .inference import Predictor as Predictor
    from .publish.export import export as export
    from .run import finetune as finetune
    from .training.arguments import SCLTrainingArguments as SCLTrainingArguments
    from .training.trainer import SCLTrainer as SCLTrainer

__version__ = "0.1.0"

# Imported on first use, so that `--help` does not wait for torch.
_HOMES = {
    **dict.fromkeys(["supcon_loss", "supcon_in_loss", "infonce_loss", "triplet_loss"], "contrastive.losses"),
    "SCLTrainer": "training.trainer",
    "SCLTrainingArguments": "training.arguments",
    "SCLClassifier": "estimator",
    "Predictor": "inference",
    "finetune": "run",
    "audit": "experiments.audit",
    "compare": "experiments.compare",
    "sweep": "experiments.sweep",
    "export": "publish.export",
    "push": "hub.upload",
}
__all__ = ["SCLError", *_HOMES]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_HOMES[name]}", __name__), name)
