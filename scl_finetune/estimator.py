"""A scikit-learn estimator over `finetune` and `Predictor`."""

import shutil
import tempfile
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, ClassifierMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted

from .config import FIELDS, option_name, read_config
from .data.labels import holds_lists
from .errors import SCLError, only_warnings
from .inference import Predictor
from .record import SETTINGS, RunFolder
from .run import finetune
from .storage import writing

# fit() takes the rows, and save() the folder.
NOT_PARAMETERS = (
    *("task", "data_dir", "dataset", "dataset_config", "train", "validation", "test", "mode", "multi_label"),
    *("text_column", "pair_column", "negative_column", "label_column", "group_column", "exact_labels", "encoding"),
    *("output_dir", "overwrite", "resume", "save_steps", "push_to_hub", "public"),
)
PARAMETERS = [name for name in FIELDS if name not in NOT_PARAMETERS]


def _table(texts: Any) -> pd.DataFrame:
    """By position, whatever the index: one column of texts, or two for pairs."""
    values = np.asarray(texts if hasattr(texts, "__len__") else list(texts), dtype=object)
    if values.ndim not in (1, 2) or values.shape[1:] not in ((), (1,), (2,)):
        raise SCLError(f"X must be a list of texts or of (text, pair) rows, not of shape {values.shape}.")
    if not len(values):
        raise SCLError("X has no texts. Give at least one.")
    table = pd.DataFrame(values)
    return table.set_axis(["text", "pair"][: table.shape[1]], axis=1)


class SCLClassifier(ClassifierMixin, TransformerMixin, BaseEstimator):
    """Takes `finetune`'s options as keywords; one that is left out, or None, is chosen as the command would.

    `y` holds labels, lists of labels, or a 0/1 matrix with a column for each label.
    """

    def __init__(self, model: str | None = None, **options: Any) -> None:
        self.__dict__.update(dict.fromkeys(PARAMETERS))
        self.set_params(model=model, **options)

    @classmethod
    def _get_param_names(cls) -> list[str]:
        return sorted(PARAMETERS)

    def set_params(self, **options: Any) -> Self:
        for key, value in options.items():
            if (name := option_name(key)) not in PARAMETERS:
                raise SCLError(f"SCLClassifier has no parameter {key!r}: fit() takes the rows, and save() the folder.")
            setattr(self, name, value)
        return self

    def __repr__(self, N_CHAR_MAX: int = 700) -> str:
        given = ", ".join(
            f"{name}={value!r}" for name, value in self.get_params(deep=False).items() if value is not None
        )
        return f"SCLClassifier({given})"

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.string = tags.input_tags.one_d_array = tags.classifier_tags.multi_label = True
        return tags

    def fit(self, X: Any, y: Any, groups: Any = None) -> Self:
        table, cells = _table(X), np.asarray(y).tolist() if hasattr(y, "shape") else list(y)
        if len(cells) != len(table):
            raise SCLError(f"There are {len(table):,} texts and {len(cells):,} labels. Give one label for each text.")
        shape: Any = getattr(y, "shape", ())
        self.label_columns_ = shape[1] if len(shape) == 2 and shape[1] > 1 else None
        if self.label_columns_:
            cells = [np.flatnonzero(row).tolist() for row in cells]
        elif len(shape) == 2:
            cells = [row[0] for row in cells]
        table["label"] = pd.Series(cells, dtype=object)
        grouping = {} if groups is None else {"group_column": "group"}
        folder = tempfile.TemporaryDirectory()
        options = {name: value for name, value in self.get_params(deep=False).items() if value is not None}
        with only_warnings():
            train = table if groups is None else table.assign(group=list(groups))
            finetune(train=train, output_dir=folder.name, exact_labels=True, **grouping, **{"report": False} | options)
        return self._open(folder)

    def _open(self, folder: tempfile.TemporaryDirectory) -> Self:
        self._folder = folder
        settings = self.get_params(deep=False)
        self.predictor_ = Predictor(
            folder.name, settings["device"] or "auto", trust_remote_code=bool(settings["trust_remote_code"])
        )
        values = self.predictor_.classes.values
        # scikit-learn's scorers take the columns of predict_proba to be in sorted order.
        self.classes_ = np.arange(self.label_columns_) if self.label_columns_ else np.unique(values)
        self._columns = np.searchsorted(self.classes_, np.array(values))
        return self

    def _in_sorted_order(self, matrix: np.ndarray) -> np.ndarray:
        result = np.zeros((len(matrix), len(self.classes_)), matrix.dtype)
        result[:, self._columns] = matrix
        return result

    def predict(self, X: Any) -> np.ndarray:
        """Labels; for multi-label, a 0/1 matrix with a column for each of `classes_`."""
        check_is_fitted(self, "predictor_")
        predicted = self.predictor_.decisions(next(self.predictor_.tables(_table(X)))[1]).predicted
        return self._in_sorted_order(predicted) if predicted.ndim > 1 else self.classes_[self._columns[predicted]]

    def predict_proba(self, X: Any) -> np.ndarray:
        check_is_fitted(self, "predictor_")
        return self._in_sorted_order(self.predictor_.predict_proba(_table(X)))

    def transform(self, X: Any) -> np.ndarray:
        """The l2-normalised embeddings."""
        check_is_fitted(self, "predictor_")
        return self.predictor_.embed(_table(X))

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        if not self.label_columns_ and holds_lists(pd.Series(list(y), dtype=object)):
            y = np.array([np.isin(self.classes_, list(row)) for row in y], dtype=int)
        return super().score(X, y, sample_weight)

    def save(self, path: str | Path, overwrite: bool = False) -> None:
        """Write an ordinary run folder."""
        check_is_fitted(self, "predictor_")
        RunFolder(path).check(overwrite, resume=False)
        with RunFolder(path).filling(keep_checkpoints=False) as draft:
            shutil.copytree(self._folder.name, draft, dirs_exist_ok=True)

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """From a run folder, with the options that it was trained with."""
        if not RunFolder(path).is_finished:
            raise SCLError(f"{path} is not a finished run. Give a folder from save(), finetune() or the command.")
        options = read_config(Path(path, SETTINGS))
        estimator = cls(
            **{
                name: options[name]
                for name in PARAMETERS
                if name in options and name not in ("device", "precision", "trust_remote_code")
            }
        )
        estimator.label_columns_ = None
        folder = tempfile.TemporaryDirectory()
        with writing(folder.name):
            shutil.copytree(
                path, folder.name, dirs_exist_ok=True, ignore=shutil.ignore_patterns("checkpoint-*", "onnx*")
            )
        return estimator._open(folder)

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds the run folder's files, so that joblib can move a fitted estimator between processes."""
        state = {name: value for name, value in vars(self).items() if name not in ("predictor_", "_folder")}
        if hasattr(self, "_folder"):
            root = Path(self._folder.name)
            state["_files"] = {
                path.relative_to(root).as_posix(): path.read_bytes() for path in root.rglob("*") if path.is_file()
            }
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        files = state.pop("_files", None)
        self.__dict__.update(state)
        if files:
            folder = tempfile.TemporaryDirectory()
            for name, content in files.items():
                Path(folder.name, name).parent.mkdir(exist_ok=True)
                Path(folder.name, name).write_bytes(content)
            self._open(folder)
