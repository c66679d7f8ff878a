"""The flags of the commands other than train, and the parser that option dataclasses become."""

import argparse
import re
from dataclasses import Field, dataclass, fields
from typing import Any, Literal, NoReturn, get_args, get_origin

from ..errors import SCLError, suggestion
from ..options import flag, option


@dataclass
class InputFlags:
    """input"""

    text: list[str] | None = option(None, "texts, in place of a file")
    pair: list[str] | None = option(None, "the second text of each pair")
    text_column: list[str] | None = option(None, "default: the training file's")
    pair_column: str | None = option(None, "default: the training file's")
    encoding: str | None = option(None, "the encoding of a text file (default: detected)")


@dataclass
class LoadFlags:
    """model"""

    device: Literal["auto", "cpu", "cuda", "mps"] = option("auto", "where to compute")
    precision: Literal["fp32", "bf16", "fp16"] = option("fp32", "half precision is faster, and less exact")
    trust_remote_code: bool = option(False, "run code that comes with the model")


@dataclass
class OutputFlags:
    """output"""

    output: str | None = option(None, "a .csv, .tsv, .jsonl, .parquet or .xlsx file; embed also .npy (default: stdout)")
    format: Literal["csv", "jsonl"] | None = option(None, "of stdout (default: csv, and jsonl for embed)")
    overwrite: bool = option(False, "replace the output if it exists")


@dataclass
class PredictFlags:
    """predict"""

    top_k: int = option(1, "also give the next most likely labels")
    reject: float | None = option(
        None, "say none of these, losing this share of in-scope texts (bare: 0.05)", bare=0.05
    )


@dataclass
class EvaluateFlags:
    """evaluate"""

    label_column: str | None = option(None, "default: the training file's")
    metric: list[str] | None = option(None, "more scores, by their name or path in the evaluate library")


@dataclass
class AuditFlags:
    """audit"""

    output: str | None = option(None, "a .csv, .tsv, .jsonl, .parquet or .xlsx file (default: stdout)")
    folds: int = option(3, "each row is judged by a model trained on the other folds")


@dataclass
class CompareFlags:
    """compare"""

    a: str | None = option(None, "a config file, or key=value,key=value (default: λ = 0)")
    b: str | None = option(None, "the other side (default: the options as given)")
    seeds: int = option(5, "runs of each side")
    score: str | None = option(None, "default: accuracy; macro_f1 for multi-label, spearman for simcse")


@dataclass
class SweepFlags:
    """sweep"""

    grid: dict[str, Any] | None = option(None, "option=value,value or set.FIELD=value,value (default: λ × τ)")
    seeds: int = option(1, "runs of each point")
    score: str | None = option(None, "default: accuracy; macro_f1 for multi-label, spearman for simcse")


@dataclass
class ExportFlags:
    """export"""

    onnx: bool = option(True, "the one format")
    int8: bool = option(False, "quantise the weights")
    output: str | None = option(None, "default: RUN/onnx or RUN/onnx-int8")
    check: str | None = option(None, "compare the two models on this file's texts (default: the demo's)")
    overwrite: bool = option(False, "replace an earlier export")
    trust_remote_code: bool = option(False, "run code that comes with the model")


@dataclass
class PushFlags:
    """push"""

    public: bool = option(False, "let the repository be public")


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        unknown = re.match(r"unrecognized arguments: (--[\w-]+)", message)
        hint = suggestion(unknown[1], self._option_string_actions) if unknown else ""
        raise SCLError(f"{message}.{hint} See `{self.prog} --help`.")


class _KeyValues(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        if not all("=" in value for value in values):
            parser.error(f"{option_string} takes key=value")
        setattr(namespace, self.dest, getattr(namespace, self.dest, {}) | dict(value.split("=", 1) for value in values))


def choices(spec: Field) -> list[str]:
    kinds = [spec.type, *get_args(spec.type)]
    return [value for kind in kinds if get_origin(kind) is Literal for value in get_args(kind)]


def default_text(spec: Field) -> str:
    if spec.metadata["auto"]:
        return "auto"
    default = spec.metadata["needs"][2] if "needs" in spec.metadata else spec.default
    return "" if default is None or default is False else "on" if default is True else str(default)


def add_group(parser: argparse.ArgumentParser, group: Any) -> None:
    """Values stay strings, and absent flags stay absent: `config.typed` converts, and a recipe fills the gaps."""
    section = parser.add_argument_group(group.__doc__)
    for spec in fields(group):
        kinds = {get_origin(kind) or kind for kind in [spec.type, *get_args(spec.type)]}
        how: dict[str, Any] = {
            "metavar": f"{{{','.join(choices(spec))}}}" if choices(spec) else spec.name.split("_")[-1].upper()
        }
        if bool in kinds:
            how = {
                "action": "store_true"
                if default_text(spec) == "" and spec.default is False
                else argparse.BooleanOptionalAction
            }
        elif dict in kinds:
            how = {"action": _KeyValues, "nargs": "+", "metavar": "KEY=VALUE"}
        elif list in kinds:
            how |= {"action": "extend", "nargs": "+"}
        elif "bare" in spec.metadata:
            how |= {"nargs": "?", "const": spec.metadata["bare"], "metavar": "RATE"}
        help = spec.metadata["help"] + (f" (default: {default_text(spec)})" if default_text(spec) else "")
        section.add_argument(flag(spec.name), dest=spec.name, default=argparse.SUPPRESS, help=help, **how)
