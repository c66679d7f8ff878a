"""The docs' code blocks and the notebooks run as written, with tiny models and data under the real names."""

import re
import runpy
import shlex
import shutil
from pathlib import Path

import nbclient
import nbformat
import pandas as pd
import pytest
import tiny

from scl_finetune.options import DEFAULT_MODEL

PAGES = [tiny.ROOT / "README.md", *sorted((tiny.ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(sh|python|yaml)\n(.*?)^```", re.DOTALL | re.MULTILINE)


@pytest.fixture
def world(hub, glue, encoder, run):
    for name in (DEFAULT_MODEL, "bert-base-uncased"):
        hub.host(name, encoder)
    demo = tiny.demo(3, 24)
    demo.to_csv("tickets.csv", index=False)
    demo.to_excel("tickets.xlsx", index=False)
    export = {"subject": "Help", "body": demo.text, "customer": demo.index // 2, "tags": demo.label + ";all"}
    pd.DataFrame(export).to_csv("export.csv")
    demo[["text"]].to_csv("new.csv", index=False)
    Path("texts.txt").write_text("\n".join(demo.text))
    Path("descriptions.yaml").write_text("billing: questions about invoices and payments")
    others = demo.text[::-1].to_numpy()
    pd.DataFrame({"sentence1": demo.text, "sentence2": others, "score": demo.index % 5}).to_csv(
        "scored.csv", index=False
    )
    pd.DataFrame({"anchor": demo.text, "positive": demo.text + "!", "negative": others}).to_csv(
        "triplets.csv", index=False
    )
    shutil.copytree(tiny.ROOT / "configs", "configs")
    return run


@pytest.mark.parametrize("page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.name)
def test_code_blocks_run(page, world, command):
    if "--output-dir runs/tickets" not in page.read_text():
        shutil.copytree(world.path, "runs/tickets")
    names, ran = {}, 0
    for language, code in BLOCK.findall(page.read_text()):
        if language == "python":
            exec(code, names)
        elif language == "yaml":
            Path("my.yaml").write_text(code)
        lines = [line for line in code.replace("\\\n", "").splitlines() if line.startswith("scl-finetune ")]
        for line in lines:
            status, _, err = command(*shlex.split(line, comments=True)[1:])
            assert status == 0, f"{line}\n{err}"
        ran += len(lines) + (language == "python")
    assert ran


@pytest.mark.parametrize("path", sorted((tiny.ROOT / "examples").glob("*.ipynb")), ids=lambda path: path.stem)
def test_notebooks_run(path, world):
    notebook = nbformat.read(path, as_version=4)
    notebook.cells.insert(0, nbformat.v4.new_code_cell("import datasets; datasets.config.USE_PARQUET_EXPORT = False"))
    nbclient.execute(notebook, cwd=".", timeout=200)
    assert notebook.cells[-1].outputs


def test_the_option_table_is_current(capsys):
    runpy.run_path(tiny.ROOT / "docs" / "options.py")
    assert capsys.readouterr().out == (tiny.ROOT / "docs" / "options.md").read_text()


def test_links_lead_somewhere():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\((?!https:)([^)#]+)", page.read_text())]
    assert links and not [link for page, link in links if not (page.parent / link).exists()]
