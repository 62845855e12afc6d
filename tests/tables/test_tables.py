import csv
import datetime
import gzip
import io
import json
import sys
import zipfile
from pathlib import Path

import datasets
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from hf_mixradix.messages import command_line_messages
from hf_mixradix.tables.columns import Columns
from hf_mixradix.tables.formats.lines import MAX_LINE
from hf_mixradix.tables.formats.source import Reading
from hf_mixradix.tables.reading import MAX_CELL, InputTable

ROWS = [("café, cook", "007"), ('say "hi"; bye', "7"), ("two\nlines", "1.10"), ("label", "1.1"), ("text", "NA")]


def read(path, labelled=True, text=None, label=None, remembered=None, **reading):
    """Return each row as `(text, label)`, or as `(text,)` if it is not `labelled`."""
    asked = {"text": text, "label": label} if labelled else {"text": text}
    table = InputTable(path, Columns(asked, remembered), Reading(**reading))
    return [(row.text, row.label) if labelled else (row.text,) for row in table]


def texts(path, **options):
    return [text for (text,) in read(path, labelled=False, **options)]


@pytest.fixture
def file(tmp_path):
    def write(content, name="a.csv"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return write


@pytest.fixture
def messages(monkeypatch):
    """The list of what the reader tells the user."""
    said = []
    monkeypatch.setattr("hf_mixradix.tables.reading.say", said.append)
    return said


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        sheet.sheet_state = "hidden" if title == "hidden" else "visible"
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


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
    "dated.csv": ("Exported,May\nTitle,Jobs\n" + CLEAN).encode(),
    "set-apart.csv": ("Jobs, May, final\n\n" + as_csv([("Title", "Code"), *ROWS])).encode(),
    "array.json": json.dumps([{"text": a, "label": b} for a, b in ROWS], indent=1).encode("utf-8-sig"),
    "table.txt": as_csv([("text", "label"), *ROWS], delimiter="|").encode(),
    "lines.data": "\n".join(json.dumps({"text": a, "label": b}) for a, b in ROWS).encode(),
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
    book.active["B4"].number_format = "000"
    book.active["B6"].number_format = "0.00"
    book.create_sheet("Notes").append(["written in May"])
    book.active.append(["clerk", 11011])
    book.active["B9"].number_format = r"00\-0000"
    book.save(tmp_path / "a.xlsx")
    assert read(tmp_path / "a.xlsx") == [*ROWS, ("clerk", "01-1011")]
    book.active.append(["welder", datetime.date(2020, 1, 10)])
    book.save(tmp_path / "a.xlsx")
    with pytest.raises(ValueError, match="row 10 has a datetime as its label"):
        read(tmp_path / "a.xlsx")


def test_a_sheet_is_taken_only_if_no_other_could_hold_the_rows(tmp_path):
    jobs = [["Beruf", "Klasse"], ["Koch", "35"]]
    codes = [["code", "description"], ["35", "Chefs"]]
    path = workbook(tmp_path / "a.xlsx", jobs=jobs, codes=codes)
    for labelled in (True, False):
        with pytest.raises(ValueError, match=r"\['jobs', 'codes'\]; choose one with --sheet"):
            read(path, labelled)
    assert read(path, text="Beruf") == [("Koch", "35")]
    assert read(path, sheet="codes") == [("Chefs", "35")]
    with pytest.raises(ValueError, match="--sheet is 'other'"):
        read(path, sheet="other")
    path = workbook(path, notes=[["Read me"], ["Made in May"]], hidden=[["text", "label"], ["old", "1"]], codes=codes)
    assert read(path) == [("Chefs", "35")]


def test_a_workbooks_errors_formulas_and_escapes(tmp_path, messages):
    rows = [["a_x000D_\nb", "c_x000D_", "#REF!"], ["d", "#N/A"], ['="e"&"f"', "g"], ["h", "=1+1"], ["i", "=2+2"]]
    path = workbook(tmp_path / "a.xlsx", jobs=[["text", "label", "unused"], *rows])
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(tmp_path / "b.xlsx", "w") as new:
        for name in old.namelist():  # Store a result for one formula, and XlsxWriter's stand-in for another.
            part = old.read(name).replace(b"1+1</f><v />", b"1+1</f><v>2</v>")
            new.writestr(name, part.replace(b"2+2</f><v />", b"2+2</f><v>0</v>"))
    assert read(tmp_path / "b.xlsx", skip_bad_rows=True) == [("a\nb", "c"), ("h", "2")]
    said = "\n".join(messages)
    assert "sheet 'jobs', header in row 1, text from 'text', label from 'label'" in said
    assert "row 3 has the error #N/A" in said
    assert "each of rows 4, 6 has a formula with no stored result" in said


def test_a_class_label_keeps_its_names_and_minus_one_is_none(tmp_path):
    features = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=["cook", "nurse"]))
    datasets.Dataset.from_dict({"text": [*"abc"], "label": [1, -1, 0]}, features).to_parquet(tmp_path / "a.parquet")
    assert read(tmp_path / "a.parquet", skip_bad_rows=True) == [("a", "nurse"), ("c", "cook")]


def test_a_whole_number_is_one_label_however_it_is_stored(file, tmp_path):
    path = file('[{"text": "a", "label": 1}, {"text": "b", "label": 1.0}, {"text": "c", "label": "1.0"}]', "a.json")
    assert read(path) == [("a", "1"), ("b", "1"), ("c", "1.0")]
    for kind in ("float32", "float64"):
        pq.write_table(pa.table({"text": ["a", "b"], "label": pa.array([10.0, 1.1], kind)}), tmp_path / "a.parquet")
        assert read(tmp_path / "a.parquet") == [("a", "10"), ("b", "1.1")]


def test_half_an_emoji_is_replaced(file):
    assert texts(file(r'{"text": "a \ud83d \ud83d\ude00"}', "a.jsonl")) == ["a \ufffd \U0001f600"]


@pytest.mark.parametrize("delimiter", ",;\t|")
def test_columns_by_number_read_a_file_with_no_header(file, delimiter):
    rows = [ROWS[0], ROWS[1], ("plain", "question")]
    path = file(as_csv([(label, "x", text) for text, label in rows], delimiter=delimiter))
    assert read(path, text="3", label="1") == rows
    assert read(path, text="3", label="1", header_row=1) == rows[1:]


@pytest.mark.parametrize(
    ("content", "flags", "message", "settled", "first"),
    [
        ("what is it,question\nopen the door,command\n", {}, "or data", {"header_row": 0, "text": "1"}, "what is it"),
        ("x = 1,code\nhello,prose\ny = 2,code\n", {}, "header or data", {"text": "1"}, "x = 1"),
        ("text,label\na,b\n", {"text": "1"}, "header or data", {"header_row": 1}, "a"),
        ("a, b;1\nc, d;2\n", {"text": "1"}, "commas or semicolons", {"delimiter": ";"}, "a, b"),
        ("name,job,code\nAnn Lee,chef,35\n", {}, "no text column", {"text": "job"}, "chef"),
        ("sku,a,b\n1,x,y\n2,title,category\n3,z,w\n", {}, "line 1: no text", {"text": "a", "label": "b"}, "x"),
        ('text\tlabel\n"I said\ta\nplain\tb\n6 ft 2"\tc\n', {}, "lines 2, 3, 4 could", {"quotes": False}, '"I said'),
        ('text\tlabel\n"a\tb\nc"\td\n', {}, "--quotes", {"quotes": True}, "a\tb\nc"),
    ],
)
def test_two_readings_are_named_and_a_flag_settles_them(file, content, flags, message, settled, first):
    with pytest.raises(ValueError, match=message):
        read(file(content), **flags)
    assert read(file(content), **flags, **settled)[0][0] == first


def test_one_text_a_line_and_fasttext(file):
    lines = ['"a, b', "", "title", "c; d", ""]
    assert texts(file("\r\n".join(lines) + "\r\n", "a.txt")) == lines
    assert texts(file('["a", null, "b"]', "a.json")) == ["a", "", "b"]
    assert texts(file("[]", "a.json")) == []
    for content in ("title\ncook\n", "hello, text\ncook\n", "1\tcook\n2\tnurse\n"):
        with pytest.raises(ValueError, match="--format csv or --format lines"):
            texts(file(content, "a.txt"))
        assert texts(file(content, "a.txt"), format="lines") == content.splitlines()
    path = file("__label__007 head, chef\n\nmidwife __label__b\n__label__a __label__b both\n", "jobs.train")
    assert texts(path) == ["head, chef", "", "midwife", "both"]
    assert read(path, skip_bad_rows=True, multi_label=False) == [("head, chef", "007"), ("midwife", "b")]


def test_text_columns_are_joined_and_all_are_needed_again(file):
    path = file("title,body,label\na,b,1\n,c,2\n")
    remembered = {"text": ["body", "title"]}
    assert read(path, text=["body", "title"]) == read(path, remembered=remembered) == [("b a", "1"), ("c", "2")]
    with pytest.raises(ValueError, match="trained on the columns"):
        texts(file("id,title\n1,a\n"), remembered=remembered)


def test_an_empty_row_of_a_lone_column_keeps_its_place(file, tmp_path):
    assert texts(file('text\na\n""\n\nb\n""\n\n')) == ["a", "", "", "b", ""]
    assert texts(workbook(tmp_path / "a.xlsx", new=[["text"], ["a"], [], ["b"], [""]])) == ["a", "", "b"]


def test_bad_rows_are_reported_together_and_skipped_on_request(file, messages):
    path = file('text,label\na,\nb,1\n"c,2\nd,3\ne,\nf,g,4\n"h\ni",5\n')
    with pytest.raises(ValueError, match=r"(?s)4 bad.*lines 2, 6 has no label.*line 4 has a broken.*line 7 has more"):
        read(path)
    assert read(path, skip_bad_rows=True) == [("b", "1"), ("d", "3"), ("h\ni", "5")]
    assert "Read 3 row(s)" in messages[-1]
    assert texts(path, skip_bad_rows=True) == ["a", "b", "", "d", "e", "", "h\ni"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b"text,label\na,1\nb,\n", "line 3 has no label"),
        ("a.csv", b"text,label\na,1\nb,c,2\n", "line 3 has more cells"),
        ("a.csv", b'text,label\n"a,1\nb,2\n', "line 2 has a broken quotation"),
        ("a.csv", b"text,label\na,1\ntext,label\n", "line 3 repeats the header"),
        ("a.csv", b"Row ID,label\n1,a\n", "no text column"),
        ("a.csv", b"x,y,z\na,b,c\n", "--text-column"),
        ("a.csv", b"title,description,label\na,b,c\n", "several columns could be the text"),
        ("a.csv", CLEAN.encode("cp1252"), "--encoding"),
        ("a.csv", CLEAN.encode("utf-16-le"), "--encoding"),
        ("a.csv", b"", "empty"),
        ("a.csv", b'"text\na\n', "line 1: .*<has a broken quotation>"),
        ("a.csv", b"text,label\n" + b"x" * (MAX_CELL + 1) + b",1\n", "line 2.*limit of 100,000"),
        ("a.csv", b"text,label\n" + b"x," * MAX_LINE, "line 2.*limit of 1,000,000"),
        ("a.csv.gz", gzip.compress(CLEAN.encode())[:-12], "cannot be read"),
        ("a.xlsx", b"not a workbook", "cannot be read"),
        ("a.jsonl", b'{"text": "a", "label": [1, [2]]}', "line 1 has a list as its label"),
        ("a.jsonl", b'{"text": "a", "labels": [0, 1, 0]}', "line 1 has a 0 or 1 for every label"),
        ("a.jsonl", b'{"text": "a", "label": 1}\n{"text": "a"', "line 2 is not JSON"),
        ("a.jsonl", b'{"text": "a", "label": 1}\n{"text": "a", "code": 2}', "line 2 has no 'label'"),
        ("a.json", b'[{"text": "a", "label": 1}', "cannot be read"),
        ("a.json", b'{"text": {"0": "a"}, "label": {"0": 1}}', "whole columns.*orient='records'"),
        ("a.parquet", b"not a table", "cannot be read"),
        ("a.txt", b"cook\nnurse\n", "no text column.*by number"),
        ("a.xls", b"\xd0\xcf\x11", "save it as xlsx"),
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


def test_a_doubled_carriage_return_adds_no_rows(file):
    for name, header in (("a.csv", "text\r\r\n"), ("a.txt", "")):
        assert texts(file(f"{header}a\r\r\n\r\r\nb\r\r\n", name)) == ["a", "", "b"]


def test_joined_files_keep_no_byte_order_mark(file):
    with pytest.raises(ValueError, match="line 3 repeats the header"):
        read(file("\ufefftext,label\na,1\n" * 2))
    assert read(file('\ufeff{"text": "a", "label": 1}\n' * 2, "a.jsonl")) == [("a", "1")] * 2


@pytest.mark.parametrize("name", ["-", "a.csv", "a.csv.gz"])
def test_gzip_parquet_and_xlsx_are_known_under_any_name(file, tmp_path, monkeypatch, name):
    parquet = tmp_path / "parquet"
    pq.write_table(pa.table({"text": ["a"], "label": ["b"]}), parquet)
    book = workbook(tmp_path / "book", jobs=[["text", "label"], ["a", "b"]])
    for plain in (b"text,label\na,b\n", parquet.read_bytes(), book.read_bytes()):
        for content in (plain, gzip.compress(plain)):
            monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(content)))
            assert read(Path("-") if name == "-" else file(content, name)) == [("a", "b")]
            assert not sys.stdin.closed


def test_labels_that_look_the_same_are_one(file):
    spellings = ["caf\xe9 1", "cafe\u0301 1", "caf\xe9\u202f1\u200b", "\ufeffcaf\xe9\xa01"]
    assert set(read(file(as_csv([("text", "label"), *(("a", label) for label in spellings)])))) == {("a", "caf\xe9 1")}


@pytest.mark.parametrize("between", [", ", ",", "; ", " "])
def test_a_separator_is_no_part_of_a_fasttext_label(file, between):
    path = file(f"__label__a{between}__label__b one, two\n__label__a, three\n__label__, four\n", "a.txt")
    assert read(path) == [("one, two", ["a", "b"]), ("three", ["a"]), ("four", [","])]


@pytest.mark.parametrize("name", ["a.xlsx", "a.parquet"])
def test_an_empty_file_is_called_empty(file, name):
    with pytest.raises(ValueError, match="is empty"):
        read(file(b"", name))


def test_several_files_each_have_their_own_format_and_header(file, tmp_path):
    first = file("title,code\na,1\n")
    second = file('{"code": 2, "description": "unused", "title": "b"}', "b.jsonl")
    assert read([first, second]) == [("a", "1"), ("b", "2")]
    with pytest.raises(ValueError, match=r"(?s)c\.csv has 1 bad.*line 2 has no label"):
        read([first, file("text,label\nc,\n", "c.csv")])
    with pytest.raises(ValueError, match="given twice"):
        read([first, second, first])
    with pytest.raises(ValueError, match="only files, or only folders"):
        read([first, tmp_path])


def test_what_is_not_used_is_named(file, tmp_path, capsys):
    (tmp_path / "images").mkdir()
    file(b"", "images/a.heic")
    with command_line_messages():
        read(file(CLEAN), sheet="jobs")
        with pytest.raises(ValueError, match="no images"):
            read(tmp_path / "images")
    said = capsys.readouterr().err
    assert "what you gave for the sheet is not used" in said
    assert "Passed over 1 file(s) with no image's suffix" in said
