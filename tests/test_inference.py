import json
import shutil
import sys
from pathlib import Path

import datasets
import numpy as np
import openpyxl
import pandas as pd
import pytest
import tiny
import torch
import transformers
from sentence_transformers import SentenceTransformer
from sklearn import metrics as reference
from sklearn.preprocessing import normalize

from scl_finetune import Predictor, SCLError, export
from scl_finetune.data import grid
from scl_finetune.data.corpus import load_corpus
from scl_finetune.data.splits import per_class
from scl_finetune.metrics import calibration_error
from scl_finetune.options import Options
from scl_finetune.training import calibration

DEMO = tiny.demo()
TEXTS = DEMO.text.tolist()


def test_each_input_row_gives_one_output_row_in_order(run, monkeypatch):
    table = pd.DataFrame(
        {"id": ["007", "1", "2", "3", "4"], "Text": ["refund", "", None, "word " * 9000, "NA"], "prediction": "mine"},
        index=[9, 9, 3, 1, 0],
    )
    predictor = run.predictor()
    result = predictor.predict(table, top_k=2)
    assert list(result) == [
        "id",
        "Text",
        "input_prediction",
        "prediction",
        "confidence",
        "prediction_2",
        "confidence_2",
    ]
    assert result.index.equals(table.index) and (result.confidence >= result.confidence_2).all()
    alone = [predictor.predict([text]).confidence[0] for text in table.Text]
    np.testing.assert_allclose(result.confidence, alone, atol=1e-5)
    monkeypatch.setattr(grid, "CHUNK_ROWS", 2)
    table.to_csv("in.csv", index=False)
    assert list(predictor.predict("in.csv").id) == list(table.id)
    np.testing.assert_allclose(predictor.predict("in.csv").confidence, alone, atol=1e-5)


def test_predictions_are_the_users_own_values(train):
    table = tiny.demo(3, 4).assign(label=[10, 2, -1] * 4)
    assert set(train(train=table).predictor().predict(table, top_k=3).iloc[0, 2::2]) == {10, 2, -1}


def test_formulas_stay_text_in_spreadsheets_and_verbatim_elsewhere(command, run):
    cells = ["=SUM(A1)", "+cmd|' /C calc'!A0", "@x", "-2+3", "-1.5", "a;=1+1"]
    pd.DataFrame({"text": cells, "=header": 1}).to_parquet("in.parquet")
    for suffix in ("csv", "xlsx", "jsonl", "parquet"):
        assert command("predict", run.path, "in.parquet", "--output", f"out.{suffix}")[0] == 0
    assert pd.read_csv("out.csv", dtype=str).text.tolist() == [f"'{cell}" for cell in cells[:4]] + cells[4:]
    assert "'=header" in pd.read_csv("out.csv") and '"a;=1+1"' in Path("out.csv").read_text()
    column = openpyxl.load_workbook("out.xlsx").active["A"][1:]
    assert [(cell.value, cell.data_type) for cell in column] == [(cell, "s") for cell in cells]
    assert [json.loads(line)["text"] for line in Path("out.jsonl").read_text().splitlines()] == cells
    assert pd.read_parquet("out.parquet").text.tolist() == cells


def test_an_output_appears_whole_or_not_at_all(command, run, monkeypatch):
    monkeypatch.setattr(grid, "CHUNK_ROWS", 100)
    Path("in.csv").write_text("text,id\n" + "hello,1\n" * 300 + "cut")
    Path("out.csv").write_text("earlier")
    assert "--overwrite" in command("predict", run.path, "in.csv", "--output", "out.csv")[2]
    assert "line 302" in command("predict", run.path, "in.csv", "--output", "out.csv", "--overwrite")[2]
    assert Path("out.csv").read_text() == "earlier" and len(list(Path().iterdir())) == 2


def test_embed_writes_unit_vectors(command, run):
    DEMO.to_csv("in.csv", index=False)
    command("embed", run.path, "in.csv", "--output", "out.npy")
    vectors = np.load("out.npy")
    assert vectors.shape == (320, 32) and np.allclose(np.linalg.norm(vectors, axis=1), 1)
    line = json.loads(command("embed", run.path, "--text", TEXTS[5])[1])
    np.testing.assert_allclose(line["embedding"], vectors[5], atol=1e-5)


def test_evaluate_equals_scikit_learn(command, run):
    DEMO.assign(label=DEMO.label.str.upper()).to_csv("in.csv", index=False)
    scores, predicted = json.loads(command("evaluate", run.path, "in.csv")[1]), run.predictor().predict(DEMO).prediction
    assert scores["accuracy"] == reference.accuracy_score(DEMO.label, predicted)
    assert scores["macro_f1"] == pytest.approx(reference.f1_score(DEMO.label, predicted, average="macro"))
    assert scores["matthews_correlation"] == pytest.approx(reference.matthews_corrcoef(DEMO.label, predicted))
    with pytest.raises(SCLError, match="does not know: 'weather'"):
        run.predictor().evaluate([("hello", "weather")])
    with pytest.raises(SCLError, match="--text-column"):
        run.predictor().predict({"words": TEXTS})


def test_a_model_with_unnamed_classes_is_scored_on_numbers_or_class_labels(run):
    shutil.copytree(run.path, "stock", ignore=shutil.ignore_patterns("scl.*"))
    config = json.loads(Path("stock/config.json").read_text())
    names = list(config["id2label"].values())
    unnamed = {"id2label": {at: f"LABEL_{at}" for at in range(len(names))}, "label2id": None}
    Path("stock/config.json").write_text(json.dumps(config | unnamed))
    numbered = DEMO.assign(label=DEMO.label.map(names.index))
    rows = datasets.Dataset.from_pandas(numbered).cast_column("label", datasets.ClassLabel(names=names))
    assert Predictor("stock").evaluate(numbered) == Predictor("stock").evaluate(rows) == run.predictor().evaluate(DEMO)


def test_empty_texts_are_counted_and_a_bare_text_is_explained(run, caplog):
    assert len(run.predictor().predict(["", "hello", " "])) == 3 and "no text: 2" in caplog.text
    for repeats in (1, 1000):
        with pytest.raises(SCLError, match="texts in a list"):
            run.predictor().embed("I want my money back. " * repeats)
    with pytest.raises(SCLError, match=r"the file is whole\.$"):
        run.predictor().embed("my file.csv")


def test_calibration_error_by_hand():
    assert calibration_error(np.array([0.9, 0.9, 0.9, 0.5]), np.array([1, 1, 0, 1])) == pytest.approx(
        0.75 * (0.9 - 2 / 3) + 0.25 * 0.5
    )


def test_the_true_temperature_and_thresholds_are_recovered():
    torch.manual_seed(0)
    logits = 2 * torch.randn(8000, 5)
    labels = torch.multinomial(logits.softmax(1), 1)[:, 0].numpy()
    assert calibration.logit_scale(3 * logits, labels) == pytest.approx(1 / 3, rel=0.05)
    wide = 3 * torch.randn(3000, 3000)
    drawn = torch.multinomial(wide.softmax(1), 1)[:, 0].numpy()
    assert calibration.logit_scale(3 * wide, drawn) == pytest.approx(1 / 3, rel=0.05)
    probabilities = logits.sigmoid().numpy()[:, :2]
    assert calibration.thresholds(probabilities, probabilities > [0.2, 0.7]) == pytest.approx([0.2, 0.7], abs=0.01)


@pytest.mark.parametrize(("rows", "counted"), [(200, 200), (1200, 128)])
def test_typicality_is_the_cosine_with_the_nearest_centre_of_64_rows_a_class_if_rows_are_many(train, rows, counted):
    kinds = ["refund please", "parcel lost"]
    table = pd.DataFrame({"text": [f"{kinds[at % 2]} {at}" for at in range(rows)], "label": np.arange(rows) % 2})
    run = train(train=table, validation=table[:20].assign(text=table.text + "?"), label_examples=False)
    sample = per_class(table.label.to_numpy(), counted // 2, run.options.seed)
    stock = SentenceTransformer(str(run.path))
    vectors = stock.encode(list(table.text[sample]), normalize_embeddings=True)
    centres = normalize(pd.DataFrame(vectors).groupby(table.label[sample].to_numpy()).mean())
    np.testing.assert_allclose(run.predictor().manifest.arrays["centres"], centres, atol=1e-5)
    expected = (stock.encode(TEXTS, normalize_embeddings=True) @ centres.T).max(1)
    np.testing.assert_allclose(run.predictor().predict(TEXTS, reject=0.1).typicality, expected, atol=1e-5)


def test_the_saved_head_is_calibrated_and_rejects_at_the_stated_rate(run, train):
    held, predictor = load_corpus(Options(task="demo")).splits["validation"], run.predictor()
    assert calibration.logit_scale(next(predictor.features(held.texts)).logits, held.labels) == pytest.approx(
        1, abs=0.01
    )
    result = predictor.predict(held.texts, top_k=2, reject=0.25)
    assert result.rejected.sum() == 16
    assert result.prediction.isna().equals(result.rejected) and result.prediction_2.isna().equals(result.rejected)
    with pytest.raises(SCLError, match="--validation"):
        train(train=tiny.demo(rows=3)).predictor().predict(TEXTS, reject=0.1)


@pytest.mark.parametrize("meaningful", [True, False])
def test_without_validation_rows_confidence_follows_accuracy_on_new_texts(train, meaningful):
    random, words = np.random.default_rng(0), np.array(["refund", "parcel", "password", "invoice"])
    labels = np.arange(472) % 4
    said = words[labels if meaningful else random.permutation(labels)]
    table = pd.DataFrame({"text": [f"{word} {word} {random.integers(99999)}" for word in said], "label": labels})
    run = train(train=table[:72], max_steps=80, learning_rate=3e-3, freeze_embeddings=False)
    predictor = run.predictor()
    assert "validation" not in run.metrics and predictor.evaluate(table[:72])["accuracy"] > 0.6
    result = predictor.predict(table[72:])
    right = (result.prediction == result.label).mean()
    assert right == pytest.approx(1 if meaningful else 0.25, abs=0.07)
    assert result.confidence.mean() == pytest.approx(right, abs=0.15)


@pytest.mark.parametrize("int8", [False, True])
def test_an_export_predicts_as_the_run_does(run, int8, tmp_path, monkeypatch):
    result = export(run.path, "exported", int8=int8)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    exported, texts = Predictor("exported"), [*TEXTS, "", " ".join(TEXTS)]
    assert exported.model is None and result["agreement"] > 0.9
    np.testing.assert_allclose(
        exported.predict_proba(texts), run.predictor().predict_proba(texts), atol=0.1 if int8 else 1e-4
    )
    assert 1 in exported.forward.sessions, "the large batch did not go in pieces"
    assert (
        len(exported.predict(texts[:1], reject=0.1)) == 1
        and b"site-packages" not in Path("exported/model.onnx").read_bytes()
    )
    with pytest.raises(SCLError, match="exists"):
        export(run.path, run.path, overwrite=True)


def test_pairs_export_and_a_bad_export_is_not_kept(train, monkeypatch):
    table = tiny.demo(2, 5).assign(pair=TEXTS[:10])
    run = train(train=table)
    folder = export(run.path, check=table)["path"]
    np.testing.assert_allclose(Predictor(folder).predict_proba(table), run.predictor().predict_proba(table), atol=1e-4)
    monkeypatch.setitem(sys.modules[export.__module__].LEAST_COSINE, True, 1.0)
    with pytest.raises(SCLError, match="differs too much"):
        export(run.path, int8=True)
    assert not (run.path / "onnx-int8").exists()


def test_a_missing_extra_says_how_to_install_it(command, run, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert 'pip install ".[onnx]"' in command("export", run.path, "--onnx")[2]


def test_no_kernel_is_fetched_from_the_hub(run, encoder):
    assert transformers.AutoModel.from_pretrained(encoder).use_kernels
    assert not run.predictor().model.use_kernels
