"""Two configurations over several seeds, on the same rows, with a verdict."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from scipy import stats

from ..config import gather, overlay, read_config, typed
from ..errors import SCLError
from ..metrics import LOWER_IS_BETTER
from ..options import flag
from ..publish import plots
from ..publish.report import write_page
from ..record import settings_of
from ..storage import whole, write_text
from ..training.job import settled
from .ledger import Ledger, default_score, scorable_corpus

Side = str | Path | Mapping[str, Any] | None


@dataclass
class Comparison:
    path: Path
    scores: pd.DataFrame  # a row for each seed, a column for each side
    difference: float  # b − a
    interval: tuple[float, float]
    verdict: str
    summary: str
    figure: Any


def paired_interval(differences: np.ndarray) -> tuple[float, float]:
    """Student's 95% interval for the mean."""
    reach = stats.t.ppf(0.975, len(differences) - 1) * differences.std(ddof=1) / np.sqrt(len(differences))
    return float(differences.mean() - reach), float(differences.mean() + reach)


def _changes(side: Side) -> dict[str, Any]:
    if isinstance(side, Mapping):
        return typed(side)
    if side is not None and "=" in str(side) and not Path(side).exists():
        return typed(dict(setting.partition("=")[::2] for setting in str(side).split(",")))
    return {} if side is None else read_config(side)


def _title(letter: str, side: Side, changes: dict[str, Any]) -> str:
    described = ", ".join(f"{name}={value}" for name, value in settings_of(changes).items()) or "as given"
    return f"{letter}: {Path(side).name if isinstance(side, str | Path) and Path(side).is_file() else described}"


def _unequal(one: dict[str, Any], other: dict[str, Any]) -> dict[str, tuple[Any, Any]]:
    return {name: (value, other[name]) for name, value in one.items() if other.get(name, value) != value}


def _figure(scores: pd.DataFrame, name: str) -> go.Figure:
    figure = go.Figure(
        [go.Scatter(x=[0, 1], y=row, name=f"seed {seed}", opacity=0.6) for seed, row in scores.iterrows()]
    )
    figure.add_scatter(x=[0, 1], y=scores.mean(), name="mean", line={"color": "black", "width": 4})
    figure.update_xaxes(tickvals=[0, 1], ticktext=[plots.safe(side, 80) for side in scores], range=[-0.3, 1.3])
    return plots.styled(figure, "Each line is one seed", yaxis_title=plots.safe(name), height=450)


def compare(a: Side = None, b: Side = None, seeds: int = 5, score: str | None = None, **options: Any) -> Comparison:
    """`a` and `b` are config files or changes to `options`. By default they are CE alone and CE+SCL."""
    if seeds < 2:
        raise SCLError("An interval needs --seeds 2 or more.")
    given = gather(options)
    if a is None and b is None:
        sides = {"CE": {"scl_lambda": 0.0}, "CE+SCL": {}}
    else:
        sides = {_title(letter, side, changes := _changes(side)): changes for letter, side in [("A", a), ("B", b)]}
    ledger = Ledger.open("compare", given, [settings_of(changes) for changes in sides.values()])
    configs = {title: overlay(given, changes) for title, changes in sides.items()}
    first, second = map(settings_of, configs.values())
    if first == second:
        raise SCLError(f"The two sides are the same. Give a {flag('scl_lambda')} above 0, or different --a and --b.")
    for config in configs.values():
        settled(config)

    rows, unequal = {}, dict[str, tuple[Any, Any]]()
    for seed in range(given.get("seed", 0), given.get("seed", 0) + seeds):
        corpora = {
            title: scorable_corpus(config | {"seed": seed}, ("test", "validation")) for title, config in configs.items()
        }
        one, other = corpora.values()
        split, score = "test" if "test" in one.splits else "validation", score or default_score(one)
        if split not in other.splits or not one.splits[split].texts.equals(other.splits[split].texts):
            raise SCLError(
                f"The two sides have different {split} rows, so they cannot be paired. Give both the same data."
            )
        runs = {
            title: ledger.run(corpora[title], config | {"seed": seed}, split, score, f"{title}, seed {seed}")
            for title, config in configs.items()
        }
        rows[seed] = {title: run.score for title, run in runs.items()}
        unequal |= _unequal(*(run.chosen for run in runs.values()))
    assert score is not None
    scores = pd.DataFrame.from_dict(rows, orient="index").rename_axis("seed")
    title_a, title_b = scores.columns
    differences = (scores[title_b] - scores[title_a]).to_numpy()
    low, high = paired_interval(differences)
    winner = title_b if (low > 0) != (score in LOWER_IS_BETTER) else title_a
    verdict = "no measurable difference" if low <= 0 <= high else f"{winner} is better"
    lines = [
        *(
            f"{title}: mean {split} {score} {values.mean():.4f} (standard deviation {values.std():.4f})"
            for title, values in scores.items()
        ),
        *(
            f"The recipe chose {flag(name)} {for_a} for A and {for_b} for B. Give it to hold it equal."
            for name, (for_a, for_b) in unequal.items()
        ),
        f"Difference over {seeds} seeds: {differences.mean():+.4f}, 95% interval {low:+.4f} to {high:+.4f}",
        f"Verdict: {verdict}.",
    ]
    result = Comparison(
        ledger.folder, scores, float(differences.mean()), (low, high), verdict, "\n".join(lines), _figure(scores, score)
    )
    facts = {"split": split, "score": score, "means": scores.mean().to_dict(), "seeds": scores.to_dict("index")}
    facts |= {"difference": result.difference, "interval": result.interval, "verdict": verdict, "unequal": unequal}
    write_text(ledger.folder / "compare.json", json.dumps(facts, indent=2))
    with whole(ledger.folder / "compare.html") as draft:
        write_page(draft, "Comparison", [result.figure], lines, {"Scores": scores.reset_index()})
    return result
