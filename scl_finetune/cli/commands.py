"""One thin function for each command. Results go to stdout or files, and notes to stderr."""

import json
import os
import re
import shlex
import sys
from typing import Any

import scl_finetune

from ..errors import SCLError, log


def _scores_line(split: str, scores: dict[str, float]) -> str:
    shown = ", ".join(f"{name} {value:.3f}" for name, value in scores.items() if name != "rows")
    return f"  {split} ({scores['rows']:,} rows): {shown}"


def train(**options: Any) -> None:
    run = scl_finetune.finetune(**options)
    if not run.metrics:  # not the main process
        return
    done, path = run.metrics["train"], shlex.quote(str(run.path))
    scored = [_scores_line(split, scores) for split, scores in run.metrics.items() if split != "train"]
    if run.options.mode == "simcse":
        unscored = "  There is no score. For one, give --validation with the columns sentence1, sentence2 and score."
        steps = [f"embed {path} texts.txt --output vectors.npy", f"--model {path} --train labelled.csv"]
    else:
        unscored = (
            "  There is no held-out score, since every row went into training. For one, give --validation FILE,\n"
            "  or run `scl-finetune compare` on the same data."
        )
        texts = (
            '--text "a text" --pair "its pair"'
            if json.loads((run.path / "scl.json").read_bytes())["columns"]["pair"]
            else '--text "your text"'
        )
        steps = [f"predict {path} {texts}", f"predict {path} new.csv --output labelled.csv", f"push {path} NAME"]
    lines = [
        f"Trained {run.options.model} on {done['rows']:,} rows: {done['steps']:,} steps in {done['seconds']:.0f} s.",
        *(scored or [unscored]),
        f"Saved to {run.path}" + (f"; open {run.path / 'report.html'} to see it." if run.options.report else "."),
        *([f"Pushed to {run.url}"] if run.url else []),
        "Next:",
        *(f"  scl-finetune {step}" for step in steps),
    ]
    print("\n".join(lines))


def _source(inputs: list[str], text: list[str] | None, pair: list[str] | None) -> Any:
    """A lone operand is a file if there is one of that name, or if it is spelled like one."""

    def is_file(word: str) -> bool:
        return (
            word == "-"
            or os.path.exists(word)
            or bool(re.fullmatch(r"\S*/\S*|.*\.(\w{2,4}|jsonl|ndjson|parquet)", word))
        )

    if len(inputs) == 1 and not text and not pair and is_file(inputs[0]):
        return inputs[0]
    if any(map(is_file, inputs)):
        raise SCLError("Give one file, or texts. For a text that looks like a file's name, use --text.")
    if texts := inputs + (text or []):
        if pair and len(pair) != len(texts):
            raise SCLError(f"There are {len(texts)} texts and {len(pair)} of --pair. Give one for each.")
        return {"text": texts} | ({"pair": pair} if pair else {})
    if sys.stdin.isatty():
        raise SCLError("There is nothing to read. Give a file, --text, or rows on stdin.")
    return "-"


def _open(
    run: str, inputs: list[str], text: Any = None, pair: Any = None, **options: Any
) -> tuple[Any, Any, dict[str, Any]]:
    """The predictor, its source, and the options that are left."""
    loading = {name: options.pop(name) for name in ("device", "precision", "trust_remote_code") if name in options}
    source = _source(inputs, text, pair)
    return scl_finetune.Predictor(run, **loading), source, options


def _stream(kind: str, output: str | None, format: str, overwrite: bool, options: dict[str, Any]) -> None:
    from ..data.writer import check_output, write

    check_output(output, overwrite, embeddings=kind == "embed")
    predictor, source, rest = _open(**options)
    write(getattr(predictor, f"{kind}_chunks")(source, **rest), output, format)
    if output and output != "-":
        log.info(f"Wrote {output}")


def predict(output: str | None = None, format: str = "csv", overwrite: bool = False, **options: Any) -> None:
    _stream("predict", output, format, overwrite, options)


def embed(output: str | None = None, format: str = "jsonl", overwrite: bool = False, **options: Any) -> None:
    _stream("embed", output, format, overwrite, options)


def evaluate(**options: Any) -> None:
    predictor, source, rest = _open(**options)
    print(json.dumps(predictor.evaluate(source, **rest), indent=2))


def audit(output: str | None = None, overwrite: bool = False, **options: Any) -> None:
    from ..data.writer import check_output, write

    check_output(output, overwrite)
    result = scl_finetune.audit(**options)
    write([result.rows], output)
    log.info(result.summary + (f"\nWrote {output}, most suspect first." if output else ""))


def compare(**options: Any) -> None:
    result = scl_finetune.compare(**options)
    print(f"{result.summary}\nThe plot is in {result.path / 'compare.html'}")


def sweep(grid: dict[str, str] | None = None, **options: Any) -> None:
    result = scl_finetune.sweep(grid and {name: values.split(",") for name, values in grid.items()}, **options)
    print(result.scores.to_string(index=False))
    print(f"The heat map is in {result.path / 'sweep.html'}\nTo train the best:")
    print(f"  scl-finetune --config {shlex.quote(str(result.path / 'best.yaml'))}")


def export(onnx: bool = True, **options: Any) -> None:
    if not onnx:
        raise SCLError("ONNX is the one format to export to; the run folder itself is a stock checkpoint.")
    print(json.dumps(scl_finetune.export(**options), indent=2))


def push(**options: Any) -> None:
    print(f"Pushed to {scl_finetune.push(**options)}")
