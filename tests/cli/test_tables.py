import csv
import datetime
import gzip
import io
import json

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from hf_mixradix.cli.columns import Columns
from hf_mixradix.cli.tables import MAX_CELL, MAX_LINE, Row, Table
from hf_mixradix.cli.training_data import hold_out

ROWS = [("café, cook", "007"), ('say "hi"; bye', "7"), ("two\nlines", "1.10"), ("label", "1.1"), ("text", "NA")]


def read(path, labelled=True, encoding="utf-8-sig", **asked):
    columns = Columns({"text": None, **({"label": None} if labelled else {}), **asked})
    return [row[1 : 2 + labelled] for row in Table(path, columns, encoding)]


def as_csv(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n", **dialect}).writerows(rows)
    return text.getvalue()


CLEAN = as_csv([("text", "label"), *ROWS])
FILES = {
    "clean.csv": CLEAN.encode(),
    "bom-crlf.CSV": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "semicolons.csv": as_csv([(" Text", "LABEL "), *ROWS], delimiter=";").encode(),
    "title.csv": as_csv(
        [("Jobs: text and label", ""), (), ("text", "label"), *ROWS[:2], ("", ""), (), *ROWS[2:]]
    ).encode(),
    "hint.csv": ("sep=;\n" + as_csv([("text", "label"), *ROWS], delimiter=";")).encode(),
    "reordered.csv": as_csv([("id", "Category", "Job_Title", ""), *((1, b, a, "") for a, b in ROWS)]).encode(),
    "tabs.tsv.gz": gzip.compress(as_csv([("text", "label"), *ROWS], delimiter="\t").encode()),
    "lines.jsonl": "\n\n".join(json.dumps({"Text": a, "label": b}) for a, b in ROWS).replace('"1.10"', "1.10").encode(),
}


@pytest.mark.parametrize("name", FILES)
def test_files_as_people_save_them_read_like_the_clean_one(tmp_path, name):
    (tmp_path / name).write_bytes(FILES[name])
    assert read(tmp_path / name) == ROWS
    assert read(tmp_path / name, labelled=False) == [row[:1] for row in ROWS]


def test_parquet_and_a_named_encoding(tmp_path):
    pq.write_table(pa.table(list(map(list, zip(*ROWS, strict=True))), ["text", "label"]), tmp_path / "a.parquet")
    (tmp_path / "a.csv").write_bytes(CLEAN.encode("cp1252"))
    assert read(tmp_path / "a.parquet") == read(tmp_path / "a.csv", encoding="cp1252") == ROWS


def test_a_workbook_is_read_as_it_is_shown(tmp_path):
    book = openpyxl.Workbook()
    numbers = [7, 7, 1.1, 1.1, "NA"]
    for row in [("Report",), (), ("Text", "Label"), *((text, n) for (text, _), n in zip(ROWS, numbers, strict=True))]:
        book.active.append(row)
    book.active["B4"].number_format, book.active["B6"].number_format = "000", "0.00"
    book.create_sheet("Notes").append(["written in May"])
    book.save(tmp_path / "a.xlsx")
    assert read(tmp_path / "a.xlsx") == ROWS
    book.active.append(["welder", datetime.date(2020, 1, 10)])
    book.save(tmp_path / "a.xlsx")
    with pytest.raises(ValueError, match="row 9: the label is a datetime"):
        read(tmp_path / "a.xlsx")
    book["Notes"].append(["text", "label"])
    book.save(tmp_path / "a.xlsx")
    with pytest.raises(ValueError, match="each of the sheets"):
        read(tmp_path / "a.xlsx")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b"text,label\na,1\nb,\n", "line 3 has no label"),
        ("a.csv", b"text,label\na,1\nb,c,2\n", "line 3 has more cells"),
        ("a.csv", b'text,label\n"a,1\nb,2\n', "line 2: .*quotation"),
        ("a.csv", b"text,label\na,1\ntext,label\n", "line 3 repeats the header"),
        ("a.csv", b"Row ID,label\n1,a\n", "no text column"),
        ("a.csv", b"x,y,z\na,b,c\n", "--text-column"),
        ("a.csv", b"title,description,label\na,b,c\n", "several columns could be the text"),
        ("a.csv", CLEAN.encode("cp1252"), "--encoding"),
        ("a.csv", CLEAN.encode("utf-16-le"), "--encoding"),
        ("a.csv", b"", "empty"),
        ("a.csv", b"text,label\n" + b"x" * (MAX_CELL + 1) + b",1\n", "line 2.*limit of 100,000"),
        ("a.csv", b"text,label\n" + b"x," * MAX_LINE, "line 2.*limit of 1,000,000"),
        ("a.csv.gz", gzip.compress(CLEAN.encode())[:-12], "cannot be read"),
        ("a.xlsx", b"not a workbook", "cannot be read"),
        ("a.jsonl", b'{"text": "a", "label": [1, 2]}', "line 1: the label is a list"),
        ("a.jsonl", b'{"text": "a", "label": 1}\n{"text": "a"', "line 2 is not JSON"),
        ("a.jsonl", b'{"text": "a", "label": 1}\n{"text": "a", "code": 2}', "line 2: no label column"),
        ("a.doc", b"", "not a known kind"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_fault_is_named_with_its_line(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        read(tmp_path / name)


def test_rows_above_a_cell_that_looks_like_a_header_are_never_skipped(tmp_path):
    for content in ("cook\nwelder\nnurse\ntitle\nclerk\n", "job,town\ncook,Oslo\ntext,Rome\n"):
        (tmp_path / "a.csv").write_text(content)
        with pytest.raises(ValueError, match="--text-column"):
            read(tmp_path / "a.csv", labelled=False)
    assert read(tmp_path / "a.csv", text="JOB") == [("cook", "Oslo"), ("text", "Rome")]


def test_holding_out_loses_no_label_and_no_row():
    rows = [Row(str(index), "x", str(min(index // 2, 20))) for index in range(200)]
    train, held = hold_out(rows, 0)
    assert (len(held), {row.label for row in held}) == (20, {"20"})
    assert sorted(train + held) == sorted(rows)
    assert hold_out(rows[:30], 0) == (rows[:30], [])
