"""A grid of settings, scored on validation rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

import pandas as pd
import plotly.graph_objects as go

from ..config import gather, overlay, typed
from ..data.writer import write
from ..errors import SCLError
from ..metrics import LOWER_IS_BETTER
from ..publish import plots
from ..publish.report import write_page
from ..record import settings_of, to_yaml
from ..storage import whole, write_text
from ..training.job import settled
from ..training.loop import typed_arguments
from .ledger import Ledger, default_score, scorable_corpus

DEFAULT_GRID = {"lambda": [0, 0.5, 0.9], "temperature": [0.05, 0.1, 0.3]}


@dataclass
class Sweep:
    path: Path
    scores: pd.DataFrame  # a row for each point, best first
    best: dict[str, Any]  # ready for finetune(**best)
    figure: Any


def _changes(point: dict[str, Any]) -> dict[str, Any]:
    extra = {name.removeprefix("set."): value for name, value in point.items() if name.startswith("set.")}
    return typed({name: value for name, value in point.items() if not name.startswith("set.")} | {"set": extra or None})


def _heat_map(table: pd.DataFrame, score: str) -> go.Figure:
    """The first option across, and every combination of the others down."""
    across, *others = table.columns[:-1]
    down = table[others].astype(str).agg(", ".join, axis=1) if others else pd.Series("", index=table.index)
    grid = table.groupby([down, table[across].astype(str)], sort=False)[score].mean().unstack(sort=False)
    figure = go.Figure(go.Heatmap(z=grid.to_numpy(), colorscale="Blues", texttemplate="%{z:.3f}", hoverinfo="z"))
    for update, title, ticks in [
        (figure.update_xaxes, across, grid.columns),
        (figure.update_yaxes, ", ".join(others), grid.index),
    ]:
        update(
            title=plots.safe(title),
            tickvals=list(range(len(ticks))),
            ticktext=list(map(plots.safe, ticks)),
            automargin=True,
        )
    return plots.styled(figure, f"Validation {plots.safe(score)}", height=220 + 60 * len(grid))


def sweep(
    grid: Mapping[str, Sequence[Any]] | None = None, seeds: int = 1, score: str | None = None, **options: Any
) -> Sweep:
    """`grid` maps an option, or `set.FIELD`, to its values. Test rows are not scored."""
    grid, given = dict(grid or DEFAULT_GRID), gather(options)
    if seeds < 1 or not all(len(values) and not isinstance(values, str) for values in grid.values()):
        raise SCLError("A sweep needs --seeds 1 or more, and a list of values for each option, as in lambda=0,0.5,0.9.")
    ledger = Ledger.open("sweep", given, grid)
    points = [dict(zip(grid, values, strict=True)) for values in product(*grid.values())]
    configs = [overlay(given, _changes(point)) for point in points]
    for config in configs:
        typed_arguments(settled(config).set)

    rows = []
    for point, config in zip(points, configs, strict=True):
        title, values = ", ".join(f"{name} {value}" for name, value in point.items()), []
        for seed in range(config.get("seed", 0), config.get("seed", 0) + seeds):
            corpus = scorable_corpus(config | {"seed": seed}, ("validation",))
            score = score or default_score(corpus)
            run = ledger.run(corpus, config | {"seed": seed}, "validation", score, f"{title}, seed {seed}")
            values.append(run.score)
        rows.append(point | {str(score): sum(values) / seeds})
    assert score is not None
    table = pd.DataFrame(rows)
    ranked = table.sort_values(score, ascending=score in LOWER_IS_BETTER, kind="stable")
    result = Sweep(ledger.folder, ranked.reset_index(drop=True), configs[ranked.index[0]], _heat_map(table, score))
    write_text(ledger.folder / "best.yaml", to_yaml(settings_of(result.best)))
    write([ranked], ledger.folder / "sweep.csv")
    note = "The best of many validation scores is a little too high; score the final run on test rows."
    with whole(ledger.folder / "sweep.html") as draft:
        write_page(draft, "Sweep", [result.figure], [note], {"Best first": ranked})
    return result
