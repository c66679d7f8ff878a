"""Files as people save them give the clean file's rows, or a message with the cause."""

import bz2
import csv
import gzip
import io
import json
import zipfile
from pathlib import Path

import datasets
import openpyxl
import pandas as pd
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from scl_finetune import SCLError
from scl_finetune.data.reader import read_chunks, read_table

ROWS = [
    ["The café's crème brûlée was très bon, I'd go again", "01"],
    ['She said "no"; twice\nand then left', "1"],
    ["NA", "null"],
    ["2024-01-02", "None"],
    ["007", "NA"],
    ["It cost €5 – a naïve résumé of the déjà vu", "1"],  # noqa: RUF001
]
RECORDS = [{"text": text, "label": label} for text, label in ROWS]


def delimited(rows, **dialect):
    stream = io.StringIO()
    csv.writer(stream, **dialect).writerows(rows)
    return stream.getvalue()


def read(content, name="rows.csv", **settings):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_table(name, **settings)


CLEAN = delimited([["text", "label"], *ROWS])
FORMS = {
    "clean.csv": CLEAN,
    "x[1].CSV": CLEAN,
    "semicolons.csv": delimited([["text", "label"], *ROWS], delimiter=";"),
    "hint.csv": "sep=;\n" + delimited([["text", "label"], *ROWS], delimiter=";"),
    "bars.csv": delimited([["text", "label"], *ROWS], delimiter="|", quoting=csv.QUOTE_ALL),
    "tabs.tsv": delimited([["text", "label"], *ROWS], delimiter="\t", lineterminator="\n"),
    "unicode.txt": delimited([["text", "label"], *ROWS], delimiter="\t").encode("utf-16"),
    "mac.csv": delimited([["text", "label"], *ROWS], lineterminator="\r", quoting=csv.QUOTE_ALL),
    "bom.csv": CLEAN.encode("utf-8-sig"),
    "windows.csv": CLEAN.encode("cp1252"),
    "title.csv": "Tickets, March\nExported today,\n\n" + CLEAN,
    "gaps.csv": delimited([[], ["text", "label"], *ROWS[:2], ["", ""], [], *ROWS[2:], ["", ""]]),
    "joined.csv": delimited([["text", "label"], *ROWS[:2], ["text", "label"], *ROWS[2:]]),
    "trailing.csv": delimited([["text", "label"], *([*row, ""] for row in ROWS)]),
    "rows.csv.gz": gzip.compress(CLEAN.encode()),
    "rows.jsonl.bz2": bz2.compress("\n\n".join(map(json.dumps, RECORDS)).encode()),
    "lines.json": "\n".join(map(json.dumps, RECORDS)),
    "list.json": json.dumps(RECORDS, indent=1),
    "wrapped.json": json.dumps({"version": "1", "data": RECORDS}),
    "columns.json": pd.DataFrame(RECORDS).to_json(),
    "rows.parquet": pd.DataFrame(RECORDS, index=[5, 3, 9, 1, 0, 2]).to_parquet(),
}


@pytest.mark.parametrize("name", FORMS)
def test_saved_forms_give_the_same_rows(name):
    assert read(FORMS[name], name).to_dict("records") == RECORDS


def test_other_containers_give_the_same_rows():
    book = openpyxl.Workbook()
    book.active.append(["Read me first"])
    sheet = book.create_sheet("data")
    for row in [["Tickets"], [], ["text", "label"], *ROWS[:3], [], *ROWS[3:]]:
        sheet.append(row)
    book.save("rows.xlsx")
    with zipfile.ZipFile("rows.zip", "w") as archive:
        archive.writestr("inner/rows.csv", CLEAN)
    dataset = datasets.Dataset.from_list(RECORDS)
    dataset.save_to_disk("saved")
    pd.DataFrame(RECORDS).to_json("list.jsonl", orient="records", indent=1)
    files = ["rows.xlsx", "rows.zip", "saved", "list.jsonl"]
    for source in (*files, dataset, pd.DataFrame(RECORDS), RECORDS, ROWS, dataset.to_dict()):
        assert read_table(source).to_dict("records") == RECORDS


def test_a_folder_for_each_class():
    for name in ("good/1.txt", "good/more/2.txt", "bad/1.txt", "bad/.DS_Store"):
        Path("tree", name).parent.mkdir(parents=True, exist_ok=True)
        Path("tree", name).write_text(f"about {name}\n")
    table = read_table("tree")
    assert table["label"].tolist() == ["bad", "good", "good"] and table["text"][2] == "about good/more/2.txt"


def test_unquoted_tsv_keeps_its_quotes_and_rows():
    for rows in (
        [['"An open quote, here', "a"], ["plain", "b"], ['and its end"', "a"]],
        [['"Hello" she said', "a"], ["plain", "b"]],
    ):
        assert read("\n".join(map("\t".join, [["sentence", "label"], *rows])), "glue.tsv").to_numpy().tolist() == rows


def test_a_file_with_no_header_keeps_its_first_row():
    table = read("gj04\t1\t\tOne text here.\ngj04\t0\t*\tAnother text here.\nks08\t1\t\tA third one.", "cola.tsv")
    assert table["column4"].tolist() == ["One text here.", "Another text here.", "A third one."]


def test_text_files_hold_a_text_a_line():
    lines = ["Hello, review my order, please", "", '"quoted', "text"]
    assert read("\r\n".join(lines), "lines.txt")["text"].tolist() == lines
    assert read('text\nwith, a comma\n""\nplain\n')["text"].tolist() == ["with, a comma", "", "plain"]


def test_the_encoding_can_be_named():
    assert read("text,label\n好,a\n".encode("gbk"), encoding="gbk")["text"][0] == "好"
    with pytest.raises(SCLError, match="no encoding"):
        read(CLEAN, encoding="klingon")


def test_utf8_that_starts_late_is_read():
    content = "text,label\n" + f"{'plain ' * 200},a\n" * 4000 + "café,b\n"
    assert read(content)["text"].iloc[-1] == "café"


def test_long_rows_come_in_small_chunks():
    Path("long.csv").write_text("text,label\n" + f"{'word ' * 200_000},a\n" * 20)
    assert max(map(len, read_chunks("long.csv"))) < 10


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "", "no rows"),
        ("a.csv", "text,label\n", "no rows"),
        ("a.json", "[]", "no rows"),
        ("a.csv", "text,label\none,a\ntwo, and more,b\n", "line 3: 3 cells"),
        ("a.csv", "text,label\none, two,a\nthree, four,b\n", "line 2: 3 cells"),
        ("a.csv", "text,label\none,a\ntwo,b\nthr", "line 4: 1 cells"),
        ("a.csv", 'text,label\none,a\n"two,b\nthree,a\n', "line 3: a quote"),
        ("a.jsonl", '{"text": "a"}\n{"text": "b', "line 2: not valid JSON"),
        ("a.csv", "```csv\r\ntext\r\none\r\n```", "code fence"),
        ("a.csv", "Here is the file:\n\n```csv\ntext\none\n```\n", "code fence"),
        ("a.csv", "\n  ```csv\ntext\none\n  ```\n", "code fence"),
        ("a.jsonl", '```\n{"text": "a"}\n```\n', "code fence"),
        ("a.csv.gz", gzip.compress(CLEAN.encode(), mtime=0)[:-20], "Cannot read"),
        ("a.parquet", "not parquet", "Cannot read"),
        ("a.xlsx", "not a sheet", "Cannot read"),
        ("a.csv", "text,label\n" + "x" * (10 * 2**20 + 5) + ",a\n", "over 10 MB"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_broken_files_are_refused_with_the_place(name, content, message):
    with pytest.raises(SCLError, match=message):
        read(content, name)


cell = st.text("ab ,;|\t\"\n'é好", min_size=1, max_size=12).map(str.strip).filter(bool)


@given(
    st.lists(st.tuples(cell, cell), min_size=1, max_size=8),
    st.sampled_from(",;\t|"),
    st.sampled_from(["utf-8-sig", "utf-16"]),
)
def test_what_a_csv_writer_wrote_comes_back(tmp_path_factory, rows, delimiter, encoding):
    # Such a cell, quoted, can equally be two rows of an unquoted TSV, which is the likelier file.
    assume(delimiter != "\t" or not any({"\t", "\n"} <= set(text) for row in rows for text in row))
    content = delimited([("Text", "LABEL"), *rows], delimiter=delimiter).encode(encoding)
    assert (
        list(read(content, str(tmp_path_factory.mktemp("rows") / "a.csv")).itertuples(index=False, name=None)) == rows
    )


def test_a_label_that_is_also_a_column_name_is_not_taken_for_the_header():
    rows = [["It broke", "bug"], ["Is it free?", "question"], ["Why so?", "question"]]
    assert read(delimited([["What they wrote", "Kind"], *rows])).to_numpy().tolist() == rows
    assert read(delimited(rows[::-1])).to_numpy().tolist() == rows[::-1]


def test_a_code_fence_inside_a_text_stays():
    text = "It fails:\n```python\nrun()\n```\n"
    assert read(delimited([["text"], [text]])).text.tolist() == [text]
