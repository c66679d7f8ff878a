"""A run folder becomes an ONNX folder, checked against the torch model before it is kept."""

import contextlib
import io
import logging
import warnings
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from ..contrastive.pairs import unit
from ..data.reader import read_table
from ..data.tasks import DEMO
from ..data.tokenize import tokenize
from ..errors import SCLError, first_line, log, require
from ..inference import Predictor
from ..model.families import ModernBert, family_of
from ..model.features import features
from ..model.packing import traceable_pass
from ..options import Source
from ..record import EXPORTS
from ..storage import whole

CHECK_ROWS = 256
# How far probabilities may move: float32 at most, int8 on average. And the least mean cosine of the embeddings.
MOST_CHANGE = {False: 1e-3, True: 0.05}
LEAST_COSINE = {False: 0.9999, True: 0.95}


class _Graph(torch.nn.Module):
    def __init__(self, predictor: Predictor) -> None:
        super().__init__()
        self.model, self.pooling = predictor.model, predictor.manifest.pooling

    def forward(self, batch: dict[str, torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
        family = family_of(self.model)
        if family and not isinstance(family, ModernBert) and self.pooling == "cls":
            embedding, logits = traceable_pass(family, batch)
        else:
            embedding, logits = features(self.model, batch, self.pooling, packing=False)
        return logits, unit(embedding)


@contextlib.contextmanager
def _muted() -> Iterator[None]:
    """The exporter and the quantiser print pages of advice that is not for our users."""
    handlers = logging.root.handlers[:]  # the quantiser adds one, which would take over our notes
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
            yield
    finally:
        logging.disable(logging.NOTSET)
        logging.root.handlers[:] = handlers


def _trace(predictor: Predictor, texts: pd.DataFrame, path: Path) -> None:
    batch = tokenize(predictor.tokenizer, texts, predictor.manifest.max_length).batch(range(min(3, len(texts))))
    batch = {name: values.repeat(2, 1) for name, values in batch.items()}  # a size of 1 would be fixed in the graph
    free = {0: "rows", 1: "tokens"}
    predictor.model.set_attn_implementation("eager")
    try:
        program = torch.onnx.export(
            _Graph(predictor).eval(), (), kwargs={"batch": batch},
            input_names=list(batch), output_names=["logits", "sentence_embedding"],
            dynamic_shapes={"batch": dict.fromkeys(batch, free)}, dynamo=True, verbose=False,
        )  # fmt: skip
    except torch.onnx.OnnxExporterError as error:
        raise SCLError(f"torch cannot export this model: {first_line(error.__cause__ or error)}") from error
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    program.save(path, external_data=False)


def _quantise(path: Path) -> None:
    import onnx
    from onnxruntime import quantization

    model = onnx.load(path)
    del model.graph.value_info[:]  # the quantiser transposes weights, and then rejects their recorded shapes
    quantization.quantize_dynamic(model, path, op_types_to_quantize=["MatMul"], per_channel=True, reduce_range=True)


def _compare(original: Predictor, exported: Predictor, texts: pd.DataFrame, int8: bool) -> dict[str, float]:
    old, new = (next(predictor.features(texts)) for predictor in (original, exported))
    figures = {"embedding_cosine": float((unit(old.embedding) * unit(new.embedding)).sum(1).mean())}
    moved = 0.0
    if original.manifest.classes:
        change = abs(original.probabilities(old.logits) - original.probabilities(new.logits)).max(1)
        same = original.decide(old.logits).predicted == original.decide(new.logits).predicted
        moved = float(change.mean() if int8 else change.max())
        figures |= {"probability_change": moved, "agreement": float(same.reshape(len(same), -1).all(1).mean())}
    if not (moved <= MOST_CHANGE[int8] and figures["embedding_cosine"] >= LEAST_COSINE[int8]):
        way_out = "Export it without --int8." if int8 else "Use the run folder itself."
        raise SCLError(f"The export differs too much from the model ({figures}), and was not kept. {way_out}")
    return figures


def export(
    run: str | Path,
    output: str | Path | None = None,
    int8: bool = False,
    check: Source = None,
    overwrite: bool = False,
    trust_remote_code: bool = False,
) -> dict[str, Any]:
    """Write a folder that `Predictor` runs with ONNX Runtime. `check` holds the texts to compare the two models on."""
    for module in ("onnx", "onnxscript", "onnxruntime"):
        require(module, "onnx")
    original = Predictor(run, "cpu", trust_remote_code=trust_remote_code)
    if original.model is None:
        raise SCLError(f"{run} is an export already. Give the run folder that it came from.")
    if output is None and not Path(run).is_dir():
        raise SCLError("Name the folder to write with --output.")
    folder = Path(output or Path(run, EXPORTS[int8]))
    if folder.exists() and not (
        overwrite and (folder / "model.onnx").exists() and not (folder / "model.safetensors").exists()
    ):
        raise SCLError(f"{folder} exists. Choose another --output; --overwrite replaces an earlier export.")
    if check is None:
        examples = read_table(DEMO)["text"]
        texts = pd.DataFrame(
            {"text": examples, **({"pair": examples[::-1].to_numpy()} if original.manifest.columns.pair else {})}
        )
    else:
        texts = next(original.tables(check))[1]
    texts = texts.iloc[np.unique(np.linspace(0, len(texts) - 1, CHECK_ROWS).astype(int))]
    with whole(folder) as draft:
        draft.mkdir()
        with _muted():
            _trace(original, texts, draft / "model.onnx")
            if int8:
                _quantise(draft / "model.onnx")
        original.model.config.save_pretrained(draft)
        original.tokenizer.save_pretrained(draft)
        replace(original.manifest, runtime="onnx").save(draft)
        figures = _compare(original, Predictor(draft, trust_remote_code=trust_remote_code), texts, int8)
    log.info(f"Checked against the torch model on {len(texts)} texts.")
    return {"path": str(folder), **figures}
