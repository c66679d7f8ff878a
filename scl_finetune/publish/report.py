"""report.html: one offline page on a run. It shows users' texts, so it is never uploaded."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from jinja2 import Environment, PackageLoader
from markupsafe import Markup
from plotly.offline import get_plotlyjs
from sklearn.manifold import TSNE
from sklearn.metrics import precision_recall_fscore_support

from ..data.corpus import Corpus, Split
from ..data.labels import Classes
from ..data.tokenize import tokenize
from ..inference import Decisions, Predictor
from ..options import Options
from . import plots

# The map is cut to these, which keeps the report to a few seconds.
MAP_POINTS, MAP_TOKENS = 300, 8000
MISTAKES, CLASS_ROWS = 25, 500


def write_page(path: Path, title: str, figures: list[Any], notes: list[str], tables: dict[str, pd.DataFrame]) -> None:
    """Texts in `notes` and `tables` are escaped by the template. The first table stands above the figures."""
    template = Environment(loader=PackageLoader("scl_finetune.publish", "."), autoescape=True).get_template("page.html")
    drawn = [
        Markup(figure.to_html(full_html=False, include_plotlyjs=False, config={"displaylogo": False}))
        for figure in figures
    ]
    page = template.render(
        title=title, notes=notes, figures=drawn, tables=list(tables.items()), plotly=Markup(get_plotlyjs())
    )
    path.write_text(page, encoding="utf-8")


def _flattened(embeddings: np.ndarray) -> np.ndarray:
    if len(np.unique(embeddings.round(4), axis=0)) < 5:
        return np.pad(embeddings, ((0, 0), (0, 2)))[:, :2]
    return TSNE(perplexity=min(20, (len(embeddings) - 1) / 3), max_iter=400, random_state=0).fit_transform(embeddings)


def _shown_texts(split: Split) -> list[str]:
    parts = [split.texts[role].str[:300] for role in ("text", "pair") if role in split.texts]
    return [" ‖ ".join(row) for row in zip(*parts, strict=True)]


def _named(targets: np.ndarray, classes: Classes) -> list[str]:
    names = np.array([*classes.names, "(unseen label)"], dtype=object)
    return [", ".join(names[:-1][row > 0]) or "(none)" for row in targets] if targets.ndim > 1 else list(names[targets])


def _by_class(truth: np.ndarray, predicted: np.ndarray, classes: Classes) -> pd.DataFrame:
    scores = precision_recall_fscore_support(truth, predicted, labels=range(len(classes)), zero_division=0)
    table = pd.DataFrame(
        {"label": classes.names, **dict(zip(["precision", "recall", "f1", "rows"], scores, strict=True))}
    )
    return table[table["rows"] > 0].astype({"rows": int}).sort_values("f1", kind="stable")


def _mistakes(split: Split, decisions: Decisions, classes: Classes) -> pd.DataFrame:
    predicted, confidence = decisions
    wrong = predicted != split.labels
    if classes.multi_label:
        wrong, confidence = wrong.any(1), (wrong * np.where(predicted, confidence, 1 - confidence)).max(1)
    rows = np.flatnonzero(wrong)[np.argsort(-confidence[wrong])[:MISTAKES]]
    labels = {"label": _named(split.labels[rows], classes), "prediction": _named(predicted[rows], classes)}
    return pd.DataFrame({"text": _shown_texts(split.take(rows)), **labels, "confidence": confidence[rows]})


class Report:
    """Made before training, to see the embedding as it was."""

    def __init__(self, corpus: Corpus, untrained: Predictor) -> None:
        self.corpus = corpus
        self.held_out = next(
            (name for name in ("validation", "test") if name in corpus.splits and corpus.classes), None
        )
        random = np.random.default_rng(0)
        splits = [corpus.splits[self.held_out]] if self.held_out else []
        splits += [corpus.train] if sum(map(len, splits)) < MAP_POINTS / 2 else []
        parts = [split.take(random.permutation(len(split))[:MAP_POINTS]) for split in splits]
        texts = pd.concat([part.texts for part in parts]).filter(["text", "pair"] if corpus.classes else ["text"])
        sample = Split(texts, np.concatenate([part.labels for part in parts]) if corpus.classes else None)
        lengths = tokenize(untrained.tokenizer, texts[:MAP_POINTS], untrained.manifest.max_length).lengths
        self.sample = sample.take(np.flatnonzero(lengths.cumsum() <= max(MAP_TOKENS, lengths[:16].sum())))
        self.sources = " and ".join([*filter(None, [self.held_out]), *["train"] * (splits[-1] is corpus.train)])
        self.before = untrained.embeddings(self.sample.texts)

    def write(
        self,
        path: Path,
        predictor: Predictor,
        metrics: dict[str, Any],
        decisions: dict[str, Decisions],
        history: list[dict[str, Any]],
        options: Options,
    ) -> dict[str, Any]:
        classes, after = self.corpus.classes, predictor.embeddings(self.sample.texts)
        labels = _named(self.sample.labels, classes) if classes else [""] * len(after)
        figures = [
            plots.embedding_map(_flattened(self.before), _flattened(after), _shown_texts(self.sample), labels),
            plots.curves(history),
        ]
        scores = pd.DataFrame([{"split": name, **values} for name, values in metrics.items() if name != "train"])
        tables = {"Scores": scores}
        notes = [
            f"{options.model}, trained on {metrics['train']['rows']:,} rows for {metrics['train']['steps']:,} steps.",
            f"The map is a t-SNE of {len(after)} {self.sources} texts; point at one to read it.",
            *self.corpus.notes,
        ]
        if classes and self.held_out:
            split, decided = self.corpus.splits[self.held_out], decisions[self.held_out]
            by_class = _by_class(split.labels, decided.predicted, classes)
            figures.append(plots.class_scores(by_class))
            if classes.multi_label:
                figures.append(plots.calibration(decided.confidence.ravel(), split.labels.ravel()))
            else:
                figures.append(plots.confusions(split.labels, decided.predicted, classes.names))
                figures.append(plots.calibration(decided.confidence, split.labels == decided.predicted))
            tables["Most confident mistakes"] = _mistakes(split, decided, classes)
            tables["Scores by class, lowest first"] = by_class.head(CLASS_ROWS)
            notes.insert(
                2, f"Scores by class, confusions, calibration and mistakes are those of the {self.held_out} rows."
            )
        elif classes:
            notes.append(
                "There are no held-out rows, so there are no scores. Give --validation FILE, or use `compare`."
            )
        write_page(path, "Training report", figures, notes, tables)
        return {figure.layout.title.text: figure for figure in figures}
