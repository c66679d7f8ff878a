"""Every test runs against a loopback Hub and an empty cache, so none needs a network."""

import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings
from loopback_hub import TOKEN, Hub

HUB, HOME = Hub(), tempfile.TemporaryDirectory()
# The libraries read these when they are imported.
for name in ("HF_HUB_CACHE", "HF_HUB_OFFLINE", "HF_DATASETS_CACHE", "TRANSFORMERS_OFFLINE"):
    os.environ.pop(name, None)
os.environ.update(HF_ENDPOINT=HUB.url, HF_HOME=HOME.name, HF_TOKEN=TOKEN, HF_HUB_DISABLE_XET="1")
os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("TEST_GPU", "")
os.environ.update(
    HF_UPDATE_DOWNLOAD_COUNTS="0", HF_HUB_DISABLE_TELEMETRY="1", OMP_NUM_THREADS="1", NO_PROXY="127.0.0.1"
)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def hub():
    yield HUB
    HUB.repos.clear()
    HUB.fault = None


@pytest.fixture
def glue(hub, monkeypatch):
    """A few rows in SST-2's layout, in the folder glue/ and on the Hub."""
    import datasets
    import tiny

    monkeypatch.setattr(datasets.config, "USE_PARQUET_EXPORT", False)  # it would ask a second host
    table, names = tiny.demo(2), datasets.ClassLabel(names=["negative", "positive"])
    features = datasets.Features(sentence=datasets.Value("string"), label=names)
    files = ""
    for split, labels in [("train", [0, 1] * 20), ("validation", [0, 1] * 5), ("test", [-1] * 4)]:
        rows = datasets.Dataset.from_dict({"sentence": table.text[: len(labels)], "label": labels}, features)
        rows.to_parquet(f"glue/sst2/{split}.parquet")
        files += f"  - split: {split}\n    path: sst2/{split}.parquet\n"
    Path("glue/README.md").write_text(f"---\nconfigs:\n- config_name: sst2\n  data_files:\n{files}---\n")
    hub.host("datasets/nyu-mll/glue", Path("glue"))


@pytest.fixture(scope="session")
def encoder(tmp_path_factory):
    import tiny

    return tiny.save(tmp_path_factory.mktemp("encoder"))


@pytest.fixture
def train(encoder):
    """finetune() on the tiny encoder and the demo, for a few steps."""
    from scl_finetune import finetune

    def run(**options):
        data = {} if options.keys() & {"train", "dataset", "task"} else {"task": "demo"}
        length = {} if "epochs" in options else {"max_steps": 3}
        return finetune(**{"model": encoder, "report": False} | data | length | options)

    return run


@pytest.fixture(scope="session")
def run(encoder, tmp_path_factory):
    """A finished run, which tests only read."""
    from scl_finetune import finetune

    folder = tmp_path_factory.mktemp("runs") / "demo"
    return finetune(
        task="demo", model=encoder, output_dir=folder, max_steps=80, learning_rate=3e-3, freeze_embeddings=False
    )


@pytest.fixture
def command(capsys):
    """The command in this process. Gives its exit status, stdout and stderr."""
    from scl_finetune.cli import main

    def call(*words):
        capsys.readouterr()
        return main([str(word) for word in words]), *capsys.readouterr()

    return call
