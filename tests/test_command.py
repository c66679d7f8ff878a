import io
import json
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
import yaml

METRIC = """
import datasets
import evaluate

class Wrong(evaluate.Metric):
    def _info(self):
        number = datasets.Value("int64")
        return evaluate.MetricInfo("", "", datasets.Features(predictions=number, references=number))

    def _compute(self, predictions, references):
        return {"wrong": sum(a != b for a, b in zip(predictions, references)) / len(references)}
"""


@pytest.fixture
def quick(encoder):
    return ["--model", encoder, "--max-steps", 2, "--no-report"]


def test_help_imports_nothing_heavy():
    script = "import sys, atexit; atexit.register(lambda: print(*sys.modules))\n"
    script += "from scl_finetune.cli import main; main(['--help'])"
    words = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert "--lambda" in words and not {"torch", "transformers", "pandas", "numpy"} & set(words)


def test_flags_win_over_the_config_and_the_summary_says_what_next(command, quick):
    Path("c.yaml").write_text(
        "task: demo\nlambda: 0.2\nlearning-rate: 1e-6\nset:\n  adam_epsilon: 1e-6\n  warmup_steps: 1"
    )
    status, out, err = command(
        "--config", "c.yaml", "--lambda", "0.4", "--set", "warmup_steps=0", "per_device_train_batch_size=5", *quick
    )
    recorded = yaml.safe_load(Path("runs/demo-1/run.yaml").read_text())
    assert status == 0 and (recorded["lambda"], recorded["learning_rate"], recorded["batch_size"]) == (0.4, 1e-6, 5)
    assert recorded["set"] == {"adam_epsilon": "1e-6", "warmup_steps": "0"}
    assert (
        "accuracy" in out and "scl-finetune predict runs/demo-1" in out and "Training" in err and "Training" not in out
    )


def test_few_rows_all_train_and_the_summary_says_so(command, quick):
    tiny.demo(rows=2).to_csv("few.csv", index=False)
    _, out, _ = command("--train", "few.csv", *quick)
    assert "on 16 rows" in out and "no held-out score" in out and "--validation" in out


def test_a_metric_comes_from_evaluate(command, quick):
    Path("wrong.py").write_text(METRIC)
    assert command("--task", "demo", "--metric", "wrong.py", "accuracy", "--output-dir", "out", *quick)[0] == 0
    scores = json.loads(Path("out/metrics.json").read_text())["validation"]
    assert scores["wrong"] == pytest.approx(1 - scores["accuracy"])


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--task sst", "Did you mean 'sst5'|Did you mean 'sst2'"),
        ("--task demo --model no/such", "no model 'no/such'"),
        ("--task demo --model ./nowhere", "no model"),
        ("--task demo --text-column body", "no column 'body'"),
        ("--task demo --lambda 1.5", "from 0 to 1"),
        ("--task demo --lambda much", "valid number"),
        ("--task demo --temperature 0", "above 0"),
        ("--task demo --lamda 1", "Did you mean '--lambda'"),
        ("--task demo --set warmup_ratio=0.1", "no field 'warmup_ratio'"),
        ("--task demo --set lr_scheduler_type=wavy", "wavy"),
        ("--task demo --set hub_token=secret", "HF_TOKEN"),
        ("--task demo --queue-size 8", "--negatives bank"),
        ("--task demo --epochs 1", "Give one"),
        ("--task demo --best-metric luck", "macro_f1"),
        ("--task demo --metric luck", "Built in"),
        ("--task demo --augment shuffle", "MODULE:FUNCTION"),
        ("--task demo --mode simcse --views 1", "other view"),
        ("--task demo --precision fp16 --device cpu", "needs a GPU"),
        ("--task demo --config bad.yaml", "Did you mean 'temperature'"),
        ("--task demo --resume", "--output-dir"),
        ("--task demo --train a.csv", "Give one of"),
        ("--train absent.csv", "No such file"),
        ("--task sst2 --data-dir nowhere", "nowhere/sst2/train.parquet"),
        ("tickets.csv", "--train FILE"),
    ],
)
def test_bad_input_gets_one_message_before_any_training(command, quick, words, message):
    Path("bad.yaml").write_text("temperatur: 0.1")
    first, *rest = words.split()
    status, out, err = command(*[first] * (not rest), *quick, *[first, *rest] * bool(rest))
    assert status == 1 and not out and err.count("error: ") == 1 and any(part in err for part in message.split("|"))
    assert not Path("runs").exists()


def test_a_folder_is_overwritten_only_when_asked_and_others_files_stay(command, quick):
    Path("out").mkdir()
    Path("out/notes.txt").write_text("mine")
    words = ["--task", "demo", "--output-dir", "out", *quick]
    assert "holds other files" in command(*words)[2]
    assert command(*words, "--overwrite")[0] == 0
    weights = Path("out/model.safetensors").read_bytes()
    assert "holds a finished run" in command(*words)[2]
    assert command(*words, "--overwrite", "--learning-rate", "1e30", "--max-steps", 20)[0] == 1
    assert Path("out/model.safetensors").read_bytes() == weights
    assert command(*words, "--overwrite", "--mode", "simcse")[0] == 0
    assert Path("out/notes.txt").read_text() == "mine" and not Path("out/scl.safetensors").exists()


def test_predict_takes_texts_files_and_stdin_alike(command, run, monkeypatch):
    texts = ["Where is my parcel?", "refund me, please"]
    Path("texts.txt").write_text("\n".join(texts))
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("\n".join(texts).encode())))
    outputs = {command("predict", run.path, *words)[1] for words in (texts, ["--text", *texts], ["texts.txt"], [])}
    assert len(outputs) == 1 and outputs.pop().startswith("text,prediction,confidence\nWhere is my parcel?,")
    assert "No such file" in command("predict", run.path, "absent.csv")[2]
    assert "no config.json" in command("predict", ".", "--text", "hello")[2]


def test_predict_ends_quietly_when_its_reader_does(run):
    Path("many.txt").write_text("where is my parcel\n" * 9000)
    words = [sys.executable, "-m", "scl_finetune", "predict", run.path, "many.txt"]
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"text,prediction,confidence\n"
        process.stdout.close()
        assert process.stderr.read() == b""
