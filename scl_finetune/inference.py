"""Prediction, evaluation and embedding with a trained model, streamed in flat memory."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch

from . import metrics
from .contrastive.pairs import unit
from .data import columns as roles
from .data import labels as labelling
from .data.columns import Columns
from .data.corpus import scored_pairs
from .data.reader import describe, read_chunks, read_table
from .data.tokenize import tokenize
from .data.writer import beside
from .errors import SCLError, listing, log
from .manifest import Manifest
from .model.batching import Forward, forward_of, run_batches, token_budget
from .model.devices import autocast, pick_device, pick_precision
from .model.exported import Exported
from .model.features import Features
from .model.load import Checkpoint, default_length
from .options import Source, check_bound

# Rows are taken in slices of at most this many logits.
MOST_LOGITS = 2**24


class Decisions(NamedTuple):
    predicted: np.ndarray  # class numbers, or multi-hot rows
    confidence: np.ndarray  # of that class, or of each label


def typicality(embeddings: torch.Tensor, arrays: dict[str, np.ndarray]) -> np.ndarray:
    """How like some class a text is: its cosine with the nearest class centre."""
    return (unit(embeddings) @ torch.from_numpy(arrays["centres"]).T).amax(1).numpy()


class Predictor:
    """A run folder, an export of one, a Hub id, or any other stock classifier, ready to use.

    A `source` is a path, a DataFrame, a Dataset, a list of texts, or a dict of columns such as text and pair.
    """

    def __init__(
        self, run: str | Path, device: str = "auto", precision: str = "fp32", trust_remote_code: bool = False
    ) -> None:
        checkpoint = Checkpoint(run, trust_remote_code)
        manifest, tokenizer = Manifest.load(checkpoint), checkpoint.tokenizer()
        if manifest and manifest.runtime == "onnx":
            if (graph := checkpoint.file("model.onnx")) is None:
                raise SCLError("The exported folder lacks model.onnx. Export it again.")
            self._adopt(None, tokenizer, manifest)
            exported = Exported(graph)
            self.forward: Forward = exported
            self.token_budget = exported.token_budget
            return
        model, has_head = checkpoint.classifier(checkpoint.config(), tokenizer.pad_token_id)
        if manifest is None:
            multi_label = model.config.problem_type == "multi_label_classification"
            classes = labelling.Classes([name for _, name in sorted(model.config.id2label.items())], multi_label)
            pooling = checkpoint.own_pooling() or "cls"
            manifest = Manifest(
                classes if has_head else None, Columns(), pooling, default_length(checkpoint, model, tokenizer)
            )
        elif manifest.classes and not has_head:
            raise SCLError(f"{run} lacks its head's weights. Copy the whole run folder.")
        self._adopt(model.to(pick_device(device)), tokenizer, manifest, precision)

    @classmethod
    def of(cls, model: Any, tokenizer: Any, manifest: Manifest, precision: str = "fp32") -> "Predictor":
        predictor = cls.__new__(cls)
        predictor._adopt(model, tokenizer, manifest, precision)
        return predictor

    def _adopt(self, model: Any, tokenizer: Any, manifest: Manifest, precision: str = "fp32") -> None:
        self.model, self.tokenizer, self.manifest = model, tokenizer, manifest
        self.device = torch.device("cpu") if model is None else model.device
        self.precision = pick_precision(precision, self.device.type)
        if model is not None:
            self.forward, self.token_budget = forward_of(model, manifest.pooling), token_budget(self.device)

    @property
    def classes(self) -> labelling.Classes:
        if self.manifest.classes is None:
            raise SCLError(
                "This model is an encoder with no classes. Use `embed`, or train on labels with it as --model."
            )
        return self.manifest.classes

    def features(self, texts: pd.DataFrame) -> Iterator[Features]:
        """For a table with the column text and perhaps pair, a slice at a time."""
        rows = max(1, min(16384, MOST_LOGITS // len(self.manifest.classes or [0])))
        for start in range(0, len(texts), rows):
            tokens = tokenize(self.tokenizer, texts.iloc[start : start + rows], self.manifest.max_length)
            with autocast(self.precision, self.device.type):
                outputs = run_batches(self.forward, tokens, self.token_budget)
            yield outputs

    def probabilities(self, logits: torch.Tensor) -> np.ndarray:
        return (logits.sigmoid() if self.classes.multi_label else logits.softmax(1)).numpy()

    def decide(self, logits: torch.Tensor) -> Decisions:
        probabilities = self.probabilities(logits)
        if self.classes.multi_label:
            return Decisions(
                (probabilities >= self.manifest.arrays.get("thresholds", 0.5)).astype(np.uint8), probabilities
            )
        return Decisions(probabilities.argmax(1), probabilities.max(1))

    def decisions(self, texts: pd.DataFrame) -> Decisions:
        parts = [self.decide(outputs.logits) for outputs in self.features(texts)]
        return Decisions(*map(np.concatenate, zip(*parts, strict=True)))

    def embeddings(self, texts: pd.DataFrame) -> np.ndarray:
        return np.concatenate([unit(outputs.embedding).numpy() for outputs in self.features(texts)])

    def tables(
        self,
        source: Source,
        text_column: str | list[str] | None = None,
        pair_column: str | None = None,
        encoding: str | None = None,
        label_column: str | None = None,
    ) -> Iterator[tuple[pd.DataFrame, pd.DataFrame]]:
        """Each chunk of the source, and its texts."""
        trained = self.manifest.columns
        named = Columns([text_column] if isinstance(text_column, str) else text_column, pair_column, label=label_column)
        columns = None
        for table in read_chunks(source, encoding, [*named.named(), *trained.named()]):
            if columns is None:
                columns = roles.for_model(table, trained, named)
            elif not roles.lookup(table, (columns.text or [""])[0]):
                table = table.reindex(columns=[*table, *(columns.text or [])])  # JSON rows may leave a field out
            yield table, roles.texts(table, columns)
        if columns is None:
            raise SCLError(f"There are no rows in {describe(source)}. Check that it is the file you meant.")

    def _results(self, outputs: Features, top_k: int, reject: float | None) -> pd.DataFrame:
        values = np.array(self.classes.values, dtype=object)
        probabilities = self.probabilities(outputs.logits).astype(float).round(6)
        ranked = outputs.logits.topk(min(top_k, len(values))).indices.numpy()
        results: dict[str, Any] = {}
        if self.classes.multi_label:
            chosen = [np.flatnonzero(row) for row in self.decide(outputs.logits).predicted]
            results["prediction"] = [values[labels].tolist() for labels in chosen]
            results["confidence"] = [row[labels].tolist() for row, labels in zip(probabilities, chosen, strict=True)]
        for rank, numbers in enumerate(ranked.T if top_k > 1 or not results else [], 1):
            suffix = f"_{rank}" if rank > 1 or self.classes.multi_label else ""
            results[f"prediction{suffix}"] = values[numbers]
            results[f"confidence{suffix}"] = probabilities[np.arange(len(numbers)), numbers]
        table = pd.DataFrame(results)
        if reject is None:
            return table.infer_objects()
        scores = typicality(outputs.embedding, self.manifest.arrays)
        rejected = scores < np.quantile(self.manifest.arrays["typicality"], reject, method="weibull")
        predictions = table.filter(like="prediction").astype(object)
        predictions.loc[rejected] = None
        return table.assign(**predictions, rejected=rejected, typicality=scores.astype(float).round(6))

    def predict_chunks(
        self, source: Source, top_k: int = 1, reject: float | None = None, **reading: Any
    ) -> Iterator[pd.DataFrame]:
        check_bound("top_k", top_k, "above 0")
        check_bound("reject", reject, "above 0 and below 1")
        nothing = Features(torch.empty(0, 0), torch.empty(0, len(self.classes)))
        if reject is not None and "typicality" not in self.manifest.arrays:
            raise SCLError(
                "--reject sets its rate on held-out rows, and this model had none. "
                "Train it with --validation FILE or --validation-share 0.2."
            )
        empty = 0
        for table, texts in self.tables(source, **reading):
            empty += int(roles.lacks_text(texts).sum())
            parts = [self._results(outputs, top_k, reject) for outputs in self.features(texts)]
            results = pd.concat(parts or [self._results(nothing, top_k, None)]).set_axis(table.index)
            yield beside(table, dict(results.items()))
        if empty:
            log.warning(f"Rows with no text: {empty:,}. Their predictions mean nothing.")

    def predict(self, source: Source, top_k: int = 1, reject: float | None = None, **reading: Any) -> pd.DataFrame:
        """The source's columns with `prediction` and `confidence`. `reject` is the share of in-scope texts to lose."""
        return _joined(self.predict_chunks(source, top_k, reject, **reading))

    def predict_proba(self, source: Source, **reading: Any) -> np.ndarray:
        """One column for each of `classes.values`."""
        parts = (outputs for _, texts in self.tables(source, **reading) for outputs in self.features(texts))
        return np.concatenate(
            [np.empty((0, len(self.classes)), np.float32), *(self.probabilities(part.logits) for part in parts)]
        )

    def embed_chunks(self, source: Source, **reading: Any) -> Iterator[pd.DataFrame]:
        for table, texts in self.tables(source, **reading):
            yield beside(table, {"embedding": list(self.embeddings(texts)) if len(texts) else []})

    def embed(self, source: Source, **reading: Any) -> np.ndarray:
        """One l2-normalised row for each text."""
        return np.array([vector for table in self.embed_chunks(source, **reading) for vector in table["embedding"]])

    def score(
        self, truth: np.ndarray, decisions: Decisions, scorers: Iterable[metrics.Scorer] = ()
    ) -> dict[str, float]:
        scores = metrics.classification_scores(truth, *decisions, len(self.classes))
        for scorer in scorers:
            scores |= scorer(truth, decisions.predicted)
        return scores | {"rows": len(truth)}

    def score_pairs(self, texts: pd.DataFrame, scores: np.ndarray) -> dict[str, float]:
        first, second = (self.embeddings(texts[role].to_frame("text")) for role in ("text", "pair"))
        return metrics.similarity_scores(first, second, scores) | {"rows": len(scores)}

    def evaluate(
        self, source: Source, label_column: str | None = None, metric: list[str] | None = None, **reading: Any
    ) -> dict[str, float]:
        """Scores on labelled rows; for an encoder with no classes, on scored pairs."""
        if self.manifest.classes is None:
            pairs = scored_pairs(read_table(source, reading.get("encoding")), "evaluate", [], required=True)
            assert pairs is not None
            return self.score_pairs(pairs.texts, pairs.labels)
        scorers = metrics.extra_scorers(metric, len(self.classes), self.classes.multi_label)
        parts, skipped = [], 0
        for table, texts in self.tables(source, label_column=label_column, **reading):
            column = (
                label_column or roles.label_for(table, self.manifest.columns) or self.manifest.columns.label or "label"
            )
            labels = self.classes.parse(table[roles.find(table, column, "label")])
            keep = np.flatnonzero(
                np.array([label is not None for label in labels], dtype=bool) & ~roles.lacks_text(texts)
            )
            truth, unseen = self.classes.encode([labels[row] for row in keep])
            if unseen:
                raise SCLError(
                    f"{describe(source)} has labels that the model does not know: {listing(unseen)}. "
                    f"It knows {listing(self.classes.values)}. Correct or remove those rows, or train with them."
                )
            skipped += len(table) - len(keep)
            if len(keep):
                predicted, confidence = self.decisions(texts.iloc[keep])
                parts.append((truth, predicted, confidence.reshape(len(keep), -1).max(1)))
        if not parts:
            raise SCLError(f"No row of {describe(source)} has both a text and a label. Check --label-column.")
        if skipped:
            log.info(f"Left out {skipped:,} rows with no text or no label.")
        truth, *decisions = map(np.concatenate, zip(*parts, strict=True))
        return self.score(truth, Decisions(*decisions), scorers)


def _joined(tables: Iterable[pd.DataFrame]) -> pd.DataFrame:
    first, *rest = tables
    return pd.concat([first, *rest], ignore_index=True) if rest else first
