"""Kills, signals, a full disk and too little memory."""

import multiprocessing
import os
import resource
import signal
import sys
from pathlib import Path

import pytest
import tiny
import torch
import yaml

from scl_finetune import SCLError, finetune
from scl_finetune.cli import main
from scl_finetune.training.step import Step

OPTIONS = {
    "task": "demo",
    "max_steps": 12,
    "save_steps": 5,
    "negatives": "moco",
    "augment": "delete",
    "best_metric": "accuracy",
    "report": False,
}


@pytest.fixture(scope="module")
def unbroken(encoder, tmp_path_factory):
    return tiny.weights(finetune(model=encoder, output_dir=tmp_path_factory.mktemp("unbroken"), **OPTIONS).path)


def die_at(folder, encoder, event, name, count):
    """Trains, and is killed just before its `count`th `event` on a file whose path ends in `name`."""
    seen = []

    def watch(kind, details):
        if kind == event and any(str(detail).endswith(name) for detail in details):
            seen.append(details)
            if len(seen) == count:
                os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(watch)
    finetune(model=encoder, output_dir=folder, **OPTIONS)


def in_another_process(function, *args):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["scl_finetune.run", "scl_finetune.publish.report"])
    process = context.Process(target=function, args=args)
    process.start()
    process.join()
    return process.exitcode


@pytest.mark.parametrize(
    ("event", "name", "resumed_from"),
    [
        ("open", "checkpoint-3/config.json", None),
        ("open", "checkpoint-6/tokenizer_config.json", 5),
        ("open", "checkpoint-10/trainer_state.json", 9),
        ("open", ".draft/scl.json", 12),
        ("os.rename", "out/metrics.json", 12),
    ],
)
def test_resume_after_kill_equals_an_unbroken_run(encoder, unbroken, tmp_path, event, name, resumed_from):
    assert in_another_process(die_at, tmp_path / "out", encoder, event, name, 1) == -signal.SIGKILL
    Path("out").rename("moved")
    run = finetune(output_dir="moved", resume=True)
    assert run.metrics["train"].get("resumed_from") == resumed_from
    tiny.assert_same(tiny.weights("moved"), unbroken, tolerance=0)
    assert len(list(Path("moved").glob("checkpoint-*"))) <= 2
    assert finetune(output_dir="moved", resume=True).metrics == run.metrics


def on_step(monkeypatch, number, action):
    train = Step.train

    def interrupted(self, wrapped, batch, step, accumulation):
        if step + 1 == number:
            action()
        return train(self, wrapped, batch, step, accumulation)

    monkeypatch.setattr(Step, "train", interrupted)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_and_prints_the_command_that_resumes(command, encoder, unbroken, monkeypatch, number):
    Path("c.yaml").write_text("\n".join(f"{name}: {value}" for name, value in OPTIONS.items()))
    on_step(monkeypatch, 4, lambda: signal.raise_signal(number))
    status, _, err = command("--config", "c.yaml", "--model", encoder)
    assert status == 128 + number and "step 4 of 12" in err
    again = err.splitlines()[-1].split()[1:]
    assert "--lambda was 0.9, now 0.5" in command(*again, "--lambda", 0.5)[2]
    tiny.demo().assign(text=lambda table: table.text + "!").to_csv("other.csv", index=False)
    assert "other data" in command(*again, "--train", "other.csv")[2]
    assert "unfinished" in command(*again[1:], "--task", "demo")[2]
    record = Path("runs/demo-1/unfinished.yaml")
    settings = yaml.safe_load(record.read_text())
    del settings["dropout"]  # as if the option were newer than the run
    record.write_text(yaml.safe_dump(settings))
    assert command(*again)[0] == 0
    tiny.assert_same(tiny.weights("runs/demo-1"), unbroken, tolerance=0)


def test_a_resume_does_not_let_the_recipe_pick_an_option_that_is_newer_than_the_run(encoder):
    quick = {"task": "demo", "shots": 4, "max_steps": 2, "report": False}
    sentence_encoder = finetune(model=encoder, pooling="mean", **quick).path
    assert finetune(model=sentence_encoder, **quick).options.shared_gradient != 1
    older = finetune(model=sentence_encoder, shared_gradient=1, **quick).path
    settings = yaml.safe_load((older / "run.yaml").read_text())
    del settings["shared_gradient"]
    (older / "run.yaml").write_text(yaml.safe_dump(settings))
    assert finetune(output_dir=older, resume=True).options.shared_gradient == 1


def train_on_a_full_disk(folder, encoder, most_bytes, save_steps):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (most_bytes, most_bytes))
    with (folder.parent / "stderr").open("w") as sys.stderr:
        words = [
            "--task",
            "demo",
            "--model",
            encoder,
            "--output-dir",
            folder,
            "--overwrite",
            "--max-steps",
            3,
            "--save-steps",
            save_steps,
        ]
        sys.exit(main([*map(str, words), "--no-freeze-embeddings"]))


# The weights, the optimiser's state and the report are each the first file not to fit.
@pytest.mark.parametrize(("most_bytes", "save_steps"), [(50_000, 1), (350_000, 1), (1_000_000, 99)])
def test_a_full_disk_is_a_clear_error_and_harms_no_earlier_run(train, encoder, tmp_path, most_bytes, save_steps):
    train(output_dir="out", seed=5)
    before = {path: path.read_bytes() for path in Path("out").glob("*.*")}
    assert in_another_process(train_on_a_full_disk, tmp_path / "out", encoder, most_bytes, save_steps) == 1
    assert "error: Cannot write" in Path("stderr").read_text()
    assert all(path.read_bytes() == content for path, content in before.items()) and not list(
        Path("out").glob("checkpoint-*")
    )


def test_an_unwritable_folder_is_refused_before_training(train, caplog):
    Path("file").touch()
    with pytest.raises(SCLError, match="Cannot write"):
        train(output_dir="file/out")
    assert "packed path" not in caplog.text


def test_out_of_memory_names_the_option(train, monkeypatch):
    on_step(monkeypatch, 1, lambda: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(SCLError, match=r"Out of memory.*--chunk-size"):
        train()
