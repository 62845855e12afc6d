import json

import datasets
import pytest
from click.testing import CliRunner
from PIL import Image

from hf_mixradix.cli.main import main
from hf_mixradix.tables import examples

TAGS = [[], ["007"], ["it's", "1.10"], [], ["a, b", "007"]]
BOOK = "code,title,parent\n1,Food,\n11,Cooks,1\n12,Bakers,1\n02,Pilots,9\n"


@pytest.fixture
def read(tmp_path, monkeypatch):
    """Run `train` up to where it would load a model, and return the data or the message."""
    found = []
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("hf_mixradix.cli.train.train_and_save", lambda files, *_: found.append(files.data))
    monkeypatch.setattr(examples, "BLOCK_ROWS", 2)

    def run(*flags, **files):
        for name, content in files.items():
            (tmp_path / name).write_text(content)
            flags += (f"--{name}-file", name)
        result = CliRunner().invoke(main, ["train", "--output-dir", "out", *flags], catch_exceptions=False)
        return result.output if result.exit_code else found.pop()

    return run


def tags_of(data):
    assert data.multi_label
    return [row.label for row in sorted(data.train, key=lambda row: row.text)]


@pytest.mark.parametrize(
    ("write", "flags"),
    [
        (str, []),
        (json.dumps, []),
        (lambda tags: str(tuple(tags)), []),
        (lambda tags: f"[{' '.join(map(repr, tags))}]", []),
        (lambda tags: str(tags) if tags else "", []),
        (" ; ".join, ["--label-separator", ";"]),
        (lambda tags: f"[{'|'.join(tags)}]", ["--label-separator", "|"]),
    ],
)
def test_cells_hold_any_number_of_labels(read, write, flags):
    cells = (write(tags).replace('"', '""') for tags in TAGS)
    table = "text,labels\n" + "".join(f'{index},"{cell}"\n' for index, cell in enumerate(cells))
    data = read(*flags, train=table, validation=table)
    assert tags_of(data) == list(data.held_out.labels) == TAGS
    assert data.label_names == ["007", "1.10", "a, b", "it's"]


def test_lists_in_json_parquet_and_fasttext(read):
    assert tags_of(read(train="\n".join(json.dumps({"text": i, "labels": x}) for i, x in enumerate(TAGS)))) == TAGS
    lines = "0\n__label__a 1\n__label__b 2\n__label__a 3\n__label__b __label__a 4\n5\n"
    assert tags_of(read("--format", "fasttext", train=lines)) == [[], ["a"], ["b"], ["a"], ["b", "a"], []]
    features = datasets.Features(text=datasets.Value("string"), labels=[datasets.ClassLabel(names=["x", "y"])])
    datasets.Dataset.from_dict({"text": ["a", "b"], "labels": [[1, 0], []]}, features).to_parquet("a.parquet")
    assert tags_of(read("--train-file", "a.parquet")) == [["y", "x"], []]


def test_a_list_among_plain_labels_needs_a_flag(read):
    table = 'text,label\na,x\nb,"[1, 2]"\n'
    assert "--label-separator" in read(train=table)
    assert read("--whole-labels", train=table).label_names == ["[1, 2]", "x"]
    assert tags_of(read("--label-separator", ";", train=table)) == [["x"], ["1", "2"]]
    lists = '{"text": "a", "label": ["x", "y"]}'
    assert "line 1 has a list of labels" in read("--whole-labels", train=table, validation=lists)


def test_a_code_book_adds_its_leaves_and_can_stand_alone(read):
    alone = read(label=BOOK)
    assert (len(alone.train), alone.label_names) == (0, ["02", "11", "12"])
    assert alone.label_texts == {"1": "Food", "11": "Cooks", "12": "Bakers", "02": "Pilots"}
    assert alone.label_parents == {"11": "1", "12": "1", "02": "9"}
    assert read(label=BOOK + "13,Millers,1.0\n").label_parents["13"] == "1.0"
    assert read(label=BOOK, train="text,label\nkitchen hand,1\n").label_names == ["02", "1", "11", "12"]


@pytest.mark.parametrize(
    ("book", "message"),
    [
        (BOOK.replace("02", "2"), "lacks 1 label(s) of the training rows, such as '02'"),
        (BOOK + "11,Chefs,1\n", "the code '11' twice, in lines 3 and 6"),
        (BOOK.replace("Food,", "Food,12"), "a circle of parents, '1' > '12' > '1'"),
        (BOOK.replace(",1\n", ",1.0\n").replace(",9", ",9.0"), "the code '1', but '1.0' as a parent"),
        (BOOK + "13,,1\n", "line 6 has no text"),
        ("a,b,c\n1,2,3\n", "has the columns label, text and optionally parent"),
    ],
)
def test_a_faulty_code_book_is_named(read, book, message):
    assert message in read(label=book, train="text,label\nchef,11\npilot,02\n")


def test_a_folder_of_images_has_a_subfolder_for_each_label(read, tmp_path):
    for name in ("007/a.png", "007/._a.png", "b/b.JPG", "loose.png"):
        (tmp_path / "images" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (4, 4)).save(tmp_path / "images" / name)
    (tmp_path / "images/b/cut.png").write_bytes(b"\x89PNG")
    (tmp_path / "images/b/again").symlink_to("..")
    said = read("--train-file", "images")
    assert "2 bad row(s)" in said
    assert "cut.png) cannot be read" in said
    assert "loose.png) is not directly in a label's subfolder" in said
    data = read("--train-file", "images", "--skip-bad-rows")
    assert data.train.are_images
    assert [row[1:3] for row in data.train] == [("images/007/a.png", "007"), ("images/b/b.JPG", "b")]
