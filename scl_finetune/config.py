"""Options as users give them (keywords, flags, YAML) become typed, checked values."""

import os
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

import yaml
from pydantic import TypeAdapter, ValidationError

from .errors import SCLError, first_line, suggestion
from .options import Options, check_bound, flag

FORMAT_VERSION = 1
FIELDS = {spec.name: spec for spec in fields(Options)}
SOURCES = ("task", "data_dir", "dataset", "dataset_config", "train")
LENGTHS = ("epochs", "max_steps")
# TrainingArguments fields that have an option of their own under another name.
OPTION_OF_ARGUMENT = {"num_train_epochs": "epochs", "per_device_train_batch_size": "batch_size"}


def convert(name: str, value: Any, annotation: Any) -> Any:
    """By the field's type, since YAML reads 1e-6 as a string and flags are all strings."""
    try:
        return TypeAdapter(annotation).validate_python(value)
    except ValidationError as error:
        raise SCLError(f"{name} cannot be {value!r}. {error.errors()[0]['msg']}.") from None


def option_name(key: str) -> str:
    name = str(key).strip().lstrip("-").replace("-", "_").lower()
    name = "scl_lambda" if name == "lambda" else name
    if name not in FIELDS:
        hint = suggestion(name, [*FIELDS, "lambda"])
        raise SCLError(f"There is no option {key!r}.{hint} See --help; TrainingArguments fields go under `set`.")
    return name


def typed(given: Mapping[str, Any]) -> dict[str, Any]:
    """The options that were really given: None, and `auto` where a recipe chooses, mean left out."""
    result = {}
    for key, value in given.items():
        spec = FIELDS[option_name(key)]
        if value is None or (isinstance(value, str) and value == "auto" and spec.metadata["auto"]):
            continue
        if isinstance(value, os.PathLike):
            value = os.fspath(value)
        if spec.type == list[str] | None and isinstance(value, str):
            value = [value]
        result[spec.name] = convert(flag(spec.name), value, spec.type)
        check_bound(spec.name, result[spec.name], spec.metadata["bound"])
    for key in list(result.get("set", {})):
        if key.startswith("hub_") or key in ("push_to_hub", "resume_from_checkpoint"):
            raise SCLError(f"--set cannot take {key}. Use --push-to-hub or --resume, and HF_TOKEN for a token.")
        if (name := OPTION_OF_ARGUMENT.get(key, key)) in FIELDS and name != "set":
            result = typed({name: result["set"].pop(key)}) | result
    return result


def read_mapping(path: str | Path) -> dict[Any, Any]:
    """A YAML or JSON mapping with every scalar as typed: `no` and `007` may be a column's or a label's name."""
    try:
        content = yaml.load(Path(path).read_bytes(), _TextLoader)
    except OSError as error:
        raise SCLError(f"Cannot read {path}: {error.strerror}.") from error
    except yaml.YAMLError as error:
        raise SCLError(f"{path} is not valid YAML in UTF-8 or UTF-16: {' '.join(str(error).split())}") from error
    if not isinstance(content, dict):
        raise SCLError(f"{path} must hold `key: value` lines.")
    return content


class _TextLoader(yaml.SafeLoader):
    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith(":null")]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }


def read_config(path: str | Path) -> dict[str, Any]:
    content = read_mapping(path)
    if convert("format_version", content.pop("format_version", FORMAT_VERSION), int) > FORMAT_VERSION:
        raise SCLError(f"{path} was written by a newer scl-finetune. Upgrade to read it.")
    content.pop("data_fingerprint", None)
    try:
        return typed(content)
    except SCLError as error:
        raise SCLError(f"{path}: {first_line(error)}") from None


def overlay(base: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """`given` wins, also over options of `base` that say the same thing in another way or no longer apply."""
    outdated: set[str] = set()
    if any(name in given for name in LENGTHS):
        outdated.update(LENGTHS)
    if any(name in given and name not in base for name in ("task", "dataset", "train")):
        outdated.update(SOURCES)
    for spec in FIELDS.values():
        switch, settings, _ = spec.metadata.get("needs", (None, [], None))
        if switch in given and given[switch] not in settings:
            outdated.add(spec.name)
    merged = {name: value for name, value in base.items() if name not in outdated} | dict(given)
    if "set" in base and "set" in given:
        merged["set"] = base["set"] | given["set"]
    return merged


def gather(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """What the user asked for: the config file, overlaid with the keywords."""
    given = typed(keywords)
    if "config" in given:
        given = overlay(read_config(given.pop("config")), given)
    if all(name in given for name in LENGTHS):
        raise SCLError("--epochs and --max-steps both set the run's length. Give one.")
    return given
