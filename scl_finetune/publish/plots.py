"""The report's figures. plotly reads tags in any text, so users' texts and labels pass through `safe`."""

import html
import textwrap
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from plotly.colors import qualitative
from plotly.subplots import make_subplots

from ..metrics import reliability

COLOURS = [*qualitative.D3, *qualitative.Dark24]
LEGEND_CLASSES = 20
TOP_CONFUSIONS = 20
STYLE = {"template": "simple_white", "font": {"family": "system-ui, sans-serif"}, "margin": {"t": 70, "r": 20}}


def safe(text: object, most: int = 40) -> str:
    """Escaped, also against a template's %{field}, and wrapped into short lines."""
    plain = " ".join(str(text)[: 4 * most].split())
    lines = textwrap.wrap(plain[:most] + "…" * (len(plain) > most), 50)
    return "<br>".join(html.escape(line, quote=False).replace("%", "&#37;") for line in lines)


def styled(figure: go.Figure, title: str, **layout: Any) -> go.Figure:
    return figure.update_layout(title=title, **STYLE, **layout)


def embedding_map(before: np.ndarray, after: np.ndarray, texts: list[str], labels: list[str]) -> go.Figure:
    figure = make_subplots(cols=2, subplot_titles=["before training", "after training"], horizontal_spacing=0.03)
    names, numbers = np.unique(labels, return_inverse=True)
    hover = np.array([f"<b>{safe(label)}</b><br>{safe(text, 240)}" for text, label in zip(texts, labels, strict=True)])
    legend = 1 < len(names) <= LEGEND_CLASSES
    groups = [(safe(name, 30), numbers == at) for at, name in enumerate(names)] if legend else [("", numbers >= 0)]
    colours = np.array(COLOURS)[numbers % len(COLOURS)]
    for column, points in enumerate([before, after], 1):
        for at, (name, rows) in enumerate(groups):
            marker = {"color": colours[rows][0] if legend else colours[rows].tolist(), "size": 7, "opacity": 0.8}
            dots = go.Scatter(
                x=points[rows, 0], y=points[rows, 1], mode="markers", marker=marker, hovertext=hover[rows].tolist(),
                hoverinfo="text", name=name, legendgroup=str(at), showlegend=legend and column == 1,
            )  # fmt: skip
            figure.add_trace(dots, row=1, col=column)
    return styled(figure.update_xaxes(visible=False).update_yaxes(visible=False), "Embedding map", height=480)


def curves(history: list[dict[str, Any]]) -> go.Figure:
    titles = {"ce_loss": "cross-entropy", "scl_loss": "contrastive loss", "separation": "separation"}
    titles |= {"eval_accuracy": "validation accuracy", "eval_spearman": "validation Spearman"}
    log = pd.DataFrame(history)
    shown = [name for name in titles if name in log]
    figure = make_subplots(cols=max(len(shown), 1), subplot_titles=[titles[name] for name in shown])
    for column, name in enumerate(shown, 1):
        points = log.dropna(subset=name)
        mode = "lines" if len(points) > 8 else "lines+markers"
        figure.add_trace(go.Scatter(x=points["step"], y=points[name], name=titles[name], mode=mode), row=1, col=column)
    return styled(figure.update_xaxes(title="step"), "Training curves", showlegend=False, height=340)


def _bars(names: list[str], values: Any, title: str, unit: str) -> go.Figure:
    """Placed by number, since plotly would read a label such as 007 as a number and merge equal ones."""
    figure = go.Figure(
        go.Bar(x=values, y=list(range(len(names))), orientation="h", hovertext=names, hoverinfo="text+x")
    )
    figure.update_yaxes(tickvals=list(range(len(names))), ticktext=names, autorange="reversed", automargin=True)
    return styled(figure, title, xaxis_title=unit, height=170 + 22 * len(names))


def class_scores(table: pd.DataFrame) -> go.Figure:
    worst = table.head(LEGEND_CLASSES)
    title = "F1 by class" + (f": the {len(worst)} lowest" if len(table) > len(worst) else "")
    return _bars([safe(name) for name in worst["label"]], worst["f1"], title, "F1").update_xaxes(range=[0, 1])


def confusions(truth: np.ndarray, predicted: np.ndarray, names: list[str]) -> go.Figure:
    counts = pd.DataFrame({"truth": truth, "predicted": predicted})[truth >= 0].value_counts()
    if len(names) > LEGEND_CLASSES:
        top = counts[[true != said for true, said in counts.index]].head(TOP_CONFUSIONS)
        pairs = [f"{safe(names[true])} → {safe(names[said])}" for true, said in top.index]
        return _bars(pairs, top.to_numpy(), "Top confusions (label → prediction)", "rows")
    numbers = list(range(len(names)))
    matrix = counts.unstack(fill_value=0).reindex(index=numbers, columns=numbers, fill_value=0)
    figure = go.Figure(
        go.Heatmap(z=matrix.to_numpy(), colorscale="Blues", texttemplate="%{z}", showscale=False, hoverinfo="z")
    )
    ticks = {"tickvals": numbers, "ticktext": [safe(name, 24) for name in names], "automargin": True}
    figure.update_xaxes(title="prediction", **ticks).update_yaxes(title="label", autorange="reversed", **ticks)
    return styled(figure, "Confusion matrix", height=280 + 24 * len(names))


def calibration(confidence: np.ndarray, correct: np.ndarray) -> go.Figure:
    stated, actual, sizes = reliability(confidence, correct)
    marker = {"size": 6 + 22 * np.sqrt(sizes / sizes.max())}
    figure = go.Figure(
        go.Scatter(x=stated, y=actual, mode="markers", marker=marker, hovertext=[f"{size:,} rows" for size in sizes])
    )
    figure.add_shape(type="line", x0=0, y0=0, x1=1, y1=1, line={"dash": "dot", "color": "grey", "width": 1}, opacity=1)
    axes = {
        "xaxis": {"title": "confidence", "range": [0, 1.04]},
        "yaxis": {"title": "share right", "range": [-0.04, 1.06]},
    }
    return styled(figure, "Calibration", height=400, **axes)
