"""TrainingArguments with the objective's options."""

from dataclasses import dataclass, fields
from typing import Any

from transformers import TrainingArguments

from ..config import typed
from ..options import Objective, complete
from ..record import function_name


def objective_of(args: Any) -> Objective:
    """A checked copy of the objective's options, read afresh since a search changes them between runs."""
    objective = Objective(**typed({spec.name: getattr(args, spec.name, None) for spec in fields(Objective)}))
    complete(objective)
    return objective


@dataclass
class SCLTrainingArguments(Objective, TrainingArguments):
    """Every TrainingArguments field, and the objective's options: `scl_lambda`, `temperature`, `loss` and the rest."""

    def __post_init__(self) -> None:
        checked = objective_of(self)
        # A search casts each trial's value to the type of the old one, and an integer would truncate it.
        self.scl_lambda, self.temperature = checked.scl_lambda, checked.temperature
        super().__post_init__()

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | ({"augment": function_name(self.augment)} if callable(self.augment) else {})
