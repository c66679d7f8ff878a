"""The real clients against the loopback Hub."""

import math
import re
import socket
from pathlib import Path

import numpy as np
import pytest
import tiny
from huggingface_hub import ModelCard, constants
from loopback_hub import TOKEN, Repo
from markdown_it import MarkdownIt

from scl_finetune import Predictor, SCLError, push
from scl_finetune.hub.card import Facts, model_card

TEXTS = tiny.demo().text.tolist()


def assert_nothing_private(repo, *paths):
    assert not [name for name in repo.files if not name.endswith((".json", ".safetensors", "README.md"))]
    for secret in [TOKEN, TEXTS[0], "private", *map(str, paths)]:
        assert not [name for name, content in repo.files.items() if secret.encode() in content]
    assert not [path for path in Path().rglob("*") if path.is_file() and TOKEN.encode() in path.read_bytes()]


def test_push_download_and_predict_the_same(hub, train, encoder, tmp_path):
    run = train(push_to_hub="tickets", report=True, save_steps=1)
    (run.path / ".env").write_text("private")
    (run.path / "predictions.json").write_text("private")
    repo = hub.repos["me/tickets"]
    repo.files["model.onnx"] = b"an earlier model"
    assert push(run.path, "tickets") == run.url == f"{hub.url}/me/tickets"
    assert repo.private and repo.commits == 2
    assert_nothing_private(repo, encoder, tmp_path)
    np.testing.assert_array_equal(
        Predictor("me/tickets").predict(TEXTS, reject=0.1), run.predictor().predict(TEXTS, reject=0.1)
    )

    card = ModelCard(repo.files["README.md"].decode())
    assert card.data.pipeline_tag == "text-classification" and "`billing`" in card.text and "`accuracy`" in card.text
    names = {}
    exec(re.search(r"```python\n(.*?)```", card.text, re.DOTALL)[1], names)
    assert names["classify"](TEXTS[0])[0]["label"] == run.predictor().predict(TEXTS[:1]).prediction[0]


def test_the_trainer_pushes_the_same_way_during_and_after_training(hub, encoder, tmp_path):
    import transformers

    model = transformers.AutoModelForSequenceClassification.from_pretrained(encoder, num_labels=3)
    pushing = {
        "push_to_hub": True,
        "hub_model_id": "me/notebook",
        "hub_token": TOKEN,
        "hub_strategy": "all_checkpoints",
    }
    trainer = tiny.trainer("out", model, tiny.dataset(), save_strategy="epoch", num_train_epochs=2, **pushing)
    trainer.processing_class = transformers.AutoTokenizer.from_pretrained(encoder)
    Path("out/data.json").write_text("private")
    trainer.train()
    trainer.push_to_hub(language="en", tags="tickets")
    repo = hub.repos["me/notebook"]
    assert repo.private and repo.commits == 3 and "tickets" in ModelCard(repo.files["README.md"].decode()).data.tags
    assert_nothing_private(repo, encoder, tmp_path)
    expected = trainer.predict(tiny.dataset()).predictions.argmax(1)
    assert Predictor("me/notebook").predict_proba(TEXTS[:16]).argmax(1).tolist() == expected.tolist()


@pytest.mark.parametrize("pairs", [False, True])
def test_the_trainers_card_shows_the_input_that_the_model_takes(hub, pairs):
    rows = [tiny.tokenizer()(*TEXTS[at : at + 1 + pairs]) | {"label": 0} for at in range(4)]
    trainer = tiny.trainer("out", tiny.model(), rows)
    trainer.push_to_hub(dataset="glue")
    card = hub.repos["me/out"].files["README.md"].decode()
    assert ("text_pair" in card) == pairs and "on `glue`" in card


def test_a_failed_push_during_training_is_loud_and_a_diverged_run_pushes_nothing(hub, caplog):
    hub.fault = 500
    settings = {"push_to_hub": True, "save_strategy": "epoch", "num_train_epochs": 1}
    trainer = tiny.trainer("out", tiny.model(), tiny.dataset(), **settings)
    trainer.train()
    assert "answered 500" in caplog.text
    hub.fault, trainer.model.classifier.bias.data[0] = None, math.nan
    with pytest.raises(SCLError, match="not finite"):
        trainer.push_to_hub()
    assert hub.repos["me/out"].commits == 0


def test_a_refused_token_stops_the_run_before_training(hub, train, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_wrong")
    with pytest.raises(SCLError, match="hf auth login"):
        train(push_to_hub="me/tickets")
    assert not Path("runs").exists()


def test_a_public_repository_needs_asking_for(hub, run, command):
    hub.repos["me/open"] = Repo(private=False)
    assert "--public" in command("push", run.path, "me/open")[2] and not hub.repos["me/open"].files
    assert command("push", run.path, "me/open", "--public")[0] == command("push", run.path, "new", "--public")[0] == 0
    assert not hub.repos["me/new"].private


@pytest.mark.parametrize("fault", [503, "cut"])
def test_a_failed_push_is_loud_and_can_be_run_again(hub, train, command, fault):
    hub.fault = fault
    with pytest.raises(SCLError, match="The run is saved") as failure:
        train(push_to_hub="me/tickets")
    assert not hub.repos["me/tickets"].files
    hub.fault = None
    assert command(*str(failure.value).splitlines()[-1].split()[1:])[0] == 0
    assert "model.safetensors" in hub.repos["me/tickets"].files


def test_labels_stay_text_in_the_card():
    labels = ["<script>alert(1)</script>", "`` [a](http://x) `", "a\n---\nlicense: mit\n# Heading", "![x](y)"]
    card = ModelCard(model_card("me/a", Facts("bert-base-uncased", labels, {}, {})))
    assert card.data.base_model == "bert-base-uncased" and card.data.license is None
    spans = [child for token in MarkdownIt().parse(card.text) for child in token.children or []]
    assert {span.type for span in spans} == {"text", "code_inline"}
    assert {" ".join(label.split()) for label in labels} <= {span.content for span in spans}


def test_a_task_and_a_model_come_from_the_hub(hub, glue, train, encoder):
    hub.host("bert-base-uncased", encoder)
    remote = train(task="sst2", model="bert-base-uncased", scl_lambda=0.9)
    by_id = train(dataset="nyu-mll/glue", dataset_config="sst2")
    local = train(task="sst2", data_dir="glue")
    assert remote.metrics["validation"] == local.metrics["validation"] == by_id.metrics["validation"]
    assert "test" not in remote.metrics and remote.predictor().classes.values == ["negative", "positive"]


def test_with_no_network_the_cache_serves_and_the_message_names_the_offline_way(hub, train, encoder, monkeypatch):
    hub.host("me/cached", encoder)
    online = train(model="me/cached")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(hub.url, f"http://127.0.0.1:{closed.getsockname()[1]}")
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        assert train(model="me/cached").metrics["validation"] == online.metrics["validation"]
        with pytest.raises(SCLError, match=r"offline.*--model FOLDER"):
            train(model="me/absent")
        with pytest.raises(SCLError, match=r"offline.*--data-dir"):
            train(task="emotion")


def test_remote_code_runs_only_when_asked(train):
    folder = Path(tiny.save("custom"))
    (folder / "config.json").write_text('{"model_type": "custom", "auto_map": {"AutoConfig": "code.Config"}}')
    (folder / "code.py").write_text("open('ran', 'w')")
    with pytest.raises(SCLError, match="--trust-remote-code"):
        train(model=folder)
    assert not Path("ran").exists()
