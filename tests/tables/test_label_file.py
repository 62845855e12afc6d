"""Code books in the shapes that their owners publish, cut down to a few made-up rows."""

import itertools
import json
import random

import pytest

from hf_mixradix.messages import command_line_messages
from hf_mixradix.tables.book_columns import BookOptions
from hf_mixradix.tables.formats.source import Reading
from hf_mixradix.tables.label_file import read_label_file
from tests.tables.test_tables import workbook

TEXTS = {"1": "Food", "11": "Bread, rolls", "12": "Cheese", "2": "Drink", "21": "Tea"}
PARENTS = {"11": "1", "12": "1", "21": "2"}


@pytest.fixture
def read(tmp_path):
    def read_book(content, name="book.csv", labels=(), header_row=None, **options):
        (tmp_path / name).write_text(content, encoding="utf-8")
        return read_label_file([tmp_path / name], Reading(header_row=header_row), BookOptions(**options), labels)

    return read_book


def lines(pattern):
    rows = enumerate(TEXTS.items(), 1)
    return "".join(
        pattern.format(code=code, text=text, parent=PARENTS.get(code, ""), level=len(code), order=order) + "\n"
        for order, (code, text) in rows
    )


def listing(codes):
    return "code,title\n" + "".join(f"{code},title {index}\n" for index, code in enumerate(codes))


BOOKS = {
    "no-header.tsv": lines("{code}\t{text}"),
    "no-header.csv": lines("{code};{text}"),
    "reversed.txt": lines("{text}|{code}"),
    "three.tsv": lines("{code}\t{text}\t{parent}"),
    "comment.tsv": "# Version 3\n" + lines("{code}\t{text}"),
    "spaces.txt": lines("{code:8}{text}"),
    "dashes.txt": "# Version: 2021\n" + lines("{code} - {text}"),
    "table.txt": "code,title\n" + lines('{code},"{text}"'),
    "label-is-title.csv": "code;label\n" + lines("{code};{text}"),
    "ids.csv": "id;label\n" + lines("{code};{text}"),
    "other-language.csv": "Schlüssel;Benennung\n" + lines("{code};{text}"),
    "notes.csv": "Goods 2020;;\n\nSeq. No.;2020 US   Code;2020 US Title\n;;\n"
    + lines("{order};{code};{text}")
    + "\nNote: some are new;;\n",
    "levels.csv": "Level;Goods 08 Code;Title EN;Definition;Notes\n" + lines("{level};{code};{text};All of it;"),
    "order.csv": "Order;Level;Code;Parent;Description;This item includes\n"
    + lines("{order};{level};{code};{parent};{text};More"),
    "keys.csv": "ID;CODE;NAME;PARENT_ID;PARENT_NAME\n" + lines("k{code};{code};{text};k{parent};").replace(";k;", ";;"),
    "null.csv": "code;preferredLabel;parentCode\n" + lines("{code};{text};{parent}").replace(";\n", ";NULL\n"),
    "array.json": json.dumps([{"code": int(code), "name": text} for code, text in TEXTS.items()]),
}


@pytest.mark.parametrize("name", BOOKS)
def test_published_shapes_read_alike(read, name):
    book = read(BOOKS[name], name)
    assert (book.texts, book.parents, book.leaves) == (TEXTS, PARENTS, {"11", "12", "21"})


@pytest.mark.parametrize(
    "branches",
    [
        ["0 01 011 0110", "1 11 111 1111", "1 11 111 1112"],
        ["A 01 01.1 01.11", "A 01 01.1 01.12", "B 09 09.1 09.10", "C 10 10.1 10.11"],
        ["A 01", "A 02", "B 05"],
        ["11 111 1111", "31-33 311 3111", "31-33 321 3211", "31-33 331 3311", "42 423 4231"],
        ["I A00-B99 A00-A09 A00 A00.0", "I A00-B99 A00-A09 A09", "I A00-B99 B99-B99 B99", "IX I10-I15 I10"],
        ["C34 C34.1 C34.10", "C34 C34.1 C34.11", "C34 C34.9 C34.90", "T36 T36.0 T36.0X1 T36.0X1A"],
        ["11-0000 11-1000 11-1010 11-1011", "15-0000 15-1200 15-1210 15-1211", "15-0000 15-1200 15-1210 15-1212"],
        ["03000000-1 03100000-2 03110000-5", "03000000-1 03100000-2 03120000-8"],
        ["01 01-1 01-11", "02 02-1 02-11"],
        ["1.0 11.0 111.0", "1.0 12.0 121.0"],
        [f"10000000 10100000 10101500 101015{number:02}" for number in range(1, 23)],
        ["A A01 A01A A01AA A01AA01", "B B01 B01A B01AB B01AB02"],
        [*(f"1 1.{number}" for number in range(1, 12)), *(f"{number} {number}.1" for number in range(2, 12))],
    ],
    ids=lambda branches: branches[0],
)
def test_headings_are_known_by_their_codes(read, branches):
    paths = [branch.split() for branch in branches]
    book = read(listing(dict.fromkeys(code for path in paths for code in path)))
    assert book.parents == {child: parent for path in paths for parent, child in itertools.pairwise(path)}


@pytest.mark.parametrize(
    "codes",
    [
        range(12),
        range(10, 16),
        range(1, 1200),
        range(100, 350),
        sorted(map(str, range(77))),
        [f"{number:03}" for number in range(1, 250)],
        [f"LABEL_{number}" for number in range(40)],
        sorted(random.Random(0).sample(range(9000), 5000)),
        sorted(map(str, random.Random(0).sample(range(90000), 3000))),
        *(sorted(random.Random(0).sample(range(40000, 45000), count)) for count in (300, 1000, 2200, 3500)),
        [1, 2, 5, 7, 12, 57, 103, 240, 555, 2048],
        ["card", "card_lost", "card_late", "CAT", "CATERING", "DOG", "FISH"],
        ["0110", "1111", "1112", "1120", "1211"],
        ["11-1011.00", "11-1011.03", *(f"11-20{number}1.00" for number in range(9))],
        ["OTHER", "0-9", "10-19", "20-29"],
    ],
)
def test_serial_numbers_and_names_are_all_labels(read, codes):
    assert read(listing(codes)).leaves == set(map(str, codes))


def test_a_doubtful_hierarchy_is_settled_by_a_flag_or_by_the_labels_in_use(read):
    content = listing([200, 201, 202, 400, 401])
    with pytest.raises(ValueError, match="'200' could be a heading.*hierarchy codes.*hierarchy none"):
        read(content)
    assert read(content, hierarchy="codes").parents == {"201": "200", "202": "200", "401": "400"}
    assert read(content, labels={"200", "401"}).parents == read(content, hierarchy="none").parents == {}
    assert read(BOOKS["order.csv"], hierarchy="none").leaves == TEXTS.keys()


def test_sections_of_a_sorted_book_are_no_labels(read):
    content = listing(["01", "01 1", "05", "05 1", "A", "B"])
    assert read(content).leaves == {"01 1", "05 1"}
    assert read(content, labels={"B"}).leaves == {"01 1", "05 1", "B"}


def test_a_path_with_a_column_for_each_step(tmp_path):
    rows = [[1, "Pets"], [37, "Pets", "Food"], [2, "Pets", "Toys"], [5, "Pets", "Toys", "Balls"]]
    book = read_label_file([workbook(tmp_path / "a.xlsx", all=rows)], options=BookOptions(text_column=[*"234"]))
    assert book.parents == {"37": "1", "2": "1", "5": "2"}


def test_uris_with_no_header(read):
    assert read("<urn:a:tea>\ttea\n<urn:a:rye>\trye\n", "a.tsv").texts == {"<urn:a:tea>": "tea", "<urn:a:rye>": "rye"}


def test_paths_give_parents(read):
    paths = ["Pets", "Pets > Food, Treats", "Pets > Food, Treats > Seed", "Toys > Kites"]
    entries = "".join(f"{code} - {path}\n" for code, path in zip((1, 3237, 2, 12), paths, strict=True))
    book = read("# Taxonomy_Version: 2021-09-21\n" + entries, "ids.txt")
    assert book.parents == {"3237": "1", "2": "3237", "12": "Toys"}
    assert book.texts["2"] == paths[2]
    assert read("# Version: 1\n" + "\n".join(paths), "paths.txt").leaves == set(paths[2:])


def test_levels_give_parents_only_if_they_form_an_outline(read):
    def parents(levels):
        rows = "".join(f"{code},the {code},{level}\n" for code, level in zip("pqrst", levels, strict=True))
        return read("code,title,level\n" + rows).parents

    assert parents("12312") == {"q": "p", "r": "q", "t": "s"}
    assert parents("11222") == parents("12233") == parents("23231") == {}


def test_a_parent_column_under_any_name_or_with_no_text(read):
    rows = "x,Food,\ny,Bread,x\nz,Rolls,y\n"
    assert read("code,title,belongs to\n" + rows).parents == {"y": "x", "z": "y"}
    assert read("code,title,group\nx,Bread,g\ny,Tea,h\n", parent_column="group").parents == {"x": "g", "y": "h"}
    assert read("code,title,parent\nx,Food,\ny,Bread,Food\n").parents == {"y": "x"}
    book = read("label,parent\nfood,\nbread,food\n")
    assert (book.texts, book.parents) == ({"food": "food", "bread": "bread"}, {"bread": "food"})
    assert book.keeping_titles({"bread": "Loaves"}).texts == {"food": "food", "bread": "Loaves"}
    assert read("id,name,parent_id\n1,Food,0\n2,Bread,1\n").parents == {"2": "1"}


@pytest.mark.parametrize("content", ["code,title\n1,\n2,\n", "code\n1\n2\n", "label,text\ntea,\nrye,\n"])
def test_missing_titles_are_refused(read, content):
    with pytest.raises(ValueError, match="no text column"):
        read(content)


def test_a_column_for_each_level(read, tmp_path):
    wide = read("major,minor,unit,title\n1,7,x,Bread\n1,8,y,Tea\n", code_column=["major", "minor", "unit"])
    assert wide.parents == {"7": "1", "x": "7", "8": "1", "y": "8"}
    rows = [["Goods"], [], ["Major", "Minor"], ["1", None, "Food"], [None, "11", "Bread"], [None, "12", "Cheese"]]
    path = workbook(tmp_path / "a.xlsx", structure=rows)
    book = read_label_file([path], Reading(header_row=3), BookOptions(code_column=["Major", "Minor"]))
    assert (book.texts["11"], book.parents) == ("Bread", {"11": "1", "12": "1"})


@pytest.mark.parametrize(
    ("content", "flag", "settled", "first"),
    [
        ("code;label_en;label_fr\n1;Food;Aliments\n", "text-column", {"text_column": ["label_fr"]}, ("1", "Aliments")),
        ("old code,new code,title\n1,7,Food\n", "code-column", {"code_column": ["new code"]}, ("7", "Food")),
        ("old code,new code,title\n1,7,Food\n", "code-column", {"labels": {"7"}}, ("7", "Food")),
        ("tea,Green tea\nrye,Rye bread\n", "header-row", {"labels": {"tea"}}, ("tea", "Green tea")),
        ("tea,Green\nrye,Dark\n", "header-row", {"code_column": ["1"]}, ("tea", "Green")),
    ],
)
def test_an_ambiguous_book_names_the_flag_that_settles_it(read, content, flag, settled, first):
    with pytest.raises(ValueError, match=f"--label-file-{flag}"):
        read(content)
    assert next(iter(read(content, **settled).texts.items())) == first


def test_labels_by_row_number(read):
    objects = '{"uid": "L0", "title": "bread", "content": ""}\n{"uid": "L1", "title": "tea", "content": "hot"}'
    with pytest.raises(ValueError, match="--label-file-number-from 0"):
        read(objects, "a.json").check_has({"0", "1"}, "the rows")
    assert read(objects, "a.json", number_from=0).texts == {"0": "bread", "1": "tea"}
    assert read("7 up\n3 bean salad\n\n", "a.txt", number_from=1).texts == {"1": "7 up", "2": "3 bean salad"}
    with pytest.raises(ValueError, match="line 2 has no text"):
        read("bread\n\ntea\n", "a.txt", number_from=0)


def test_several_files_are_one_book(tmp_path):
    paths = [tmp_path / "groups.csv", tmp_path / "goods.tsv"]
    paths[0].write_text("code,title\n1,Food\n2,Drink\n")
    paths[1].write_text("1\tFood\n11\tBread, rolls\n12\tCheese\n21\tTea\n")
    assert read_label_file(paths)[1:] == (TEXTS, PARENTS)
    paths[1].write_text("1\tFuel\n11\tCoal\n")
    with pytest.raises(ValueError, match="'1' has one text or parent in .*groups.csv, line 2.*goods.tsv, line 1"):
        read_label_file(paths)


def test_it_says_how_the_book_was_read(read, capsys):
    with command_line_messages():
        read(BOOKS["notes.csv"])
    said = capsys.readouterr().err
    assert "header in line 3, label from '2020 US   Code', text from '2020 US Title'" in said
    assert "Taking line(s) 11 of" in said
    assert "not read: 'Seq. No.'" in said
    assert "'2' is the heading of '21'" in said


@pytest.mark.parametrize(
    "codes",
    [
        "1 1.1 1.1.1 1.1.1.1 1.1.1.2 1.1.1.8 1.1.1.10 1.1.1.11 1.1.1.12",
        "1 1.1 1.1.1 1.1.1.1 1.1.1.10 1.1.1.11 1.1.1.2 10 10.1",
        "01 01.1 01.1.1 01.1.2 01.1.10 01.2 01.2.1",
        "3 3.4 3.4.11 3.4.11.1 3.4.21 3.4.21.1 3.4.21.4 3.4.21.10 3.4.21.12 3.4.21.41",
        "1 1.1 1.2 1.8 1.10 1.11 1.12 2 2.1",
        "1 1.1 1.10 1.2",
        "1 1.1 1.10 1.11 1.2 1.3 2 2.1 2.10 2.2 3 3.1",
        "1 1.1 1.10 1.11 1.2 1.3 1.4 1.5 1.6 1.7 1.8 1.9 10 10.1 10.2 2 2.1",
    ],
)
def test_numbers_after_a_dot_are_siblings_despite_gaps(read, codes):
    parents = {code: code.rpartition(".")[0] for code in codes.split() if "." in code}
    assert read(listing(codes.split())).parents == parents


def test_a_digit_after_one_dot_adds_a_level_if_its_siblings_have_children_too(read):
    parents = read(listing(["01", "01.1", "01.10", "01.2", "01.20", "01.21"])).parents
    assert parents == {"01.1": "01", "01.10": "01.1", "01.2": "01", "01.20": "01.2", "01.21": "01.2"}


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("entry", [lambda title: title, lambda title: {"title": title}])
def test_a_json_object_of_codes(tmp_path, indent, entry):
    titles = {"007": "Spies", "1.10": "Cooks", "NA": "Not known"}
    path = tmp_path / "book.json"
    path.write_text(json.dumps({code: entry(title) for code, title in titles.items()}, indent=indent))
    assert read_label_file([path]).texts == titles


def test_a_json_object_that_repeats_a_code_is_refused(tmp_path):
    path = tmp_path / "book.json"
    path.write_text('{"a": "Spies", "b": "Cooks", "a": "Nurses"}')
    with pytest.raises(ValueError, match="'a'"):
        read_label_file([path])


def test_a_digit_after_a_second_dot_can_add_a_level(read):
    path = ["01", "01.1", "01.11", "01.11.1", "01.11.11"]
    assert read(listing(path)).parents == {child: parent for parent, child in itertools.pairwise(path)}


def test_a_code_that_lost_its_zero_is_no_heading_in_another_section(read):
    book = read(listing(["A", 1, 1.1, 1.11, "B", 5, "C", 10, 10.1, 11]))
    assert book.parents == {"1": "A", "1.1": "1", "1.11": "1.1", "5": "B", "10": "C", "10.1": "10", "11": "C"}
    by_level = read(listing(["A", "01", "C", "10", "011", "101"]))
    assert by_level.parents == {"01": "A", "10": "C", "011": "01", "101": "10"}


def test_cross_references_and_comparisons_are_no_hierarchy(read):
    references = "code,title,see also\n1111,Legislators,1112\n1112,Officials,\n1113,Chiefs,1112\n"
    assert read(references).leaves == {"1111", "1112", "1113"}
    assert read(references, parent_column="see also").parents == {"1111": "1112", "1113": "1112"}
    assert read("code,title\nE66.1,Obesity BMI > 30\nP07,Weight > 2500 g\nP08,Weight\n").parents == {}


@pytest.mark.parametrize("column", ["parent_id", "parent"])
def test_parents_are_ids_even_if_codes_look_alike(read, column):
    rows = "1,10,Food,\n2,20,Drink,\n3,1,Bread,1\n4,2,Beer,2\n5,3,Wine,2\n"
    assert read(f"id,code,title,{column}\n" + rows).parents == {"1": "10", "2": "20", "3": "20"}


def test_the_name_of_a_parent_column_tells_ids_from_codes(read):
    rows = "1,2,Food,0\n2,1,Drink,0\n3,7,Tea,2\n"
    assert read("id,code,title,parent_id\n" + rows).parents == {"7": "1"}
    assert read("id,code,title,parent_code\n" + rows).parents == {"7": "2"}


def test_a_parent_column_in_one_file_leaves_the_hierarchy_of_another(tmp_path, capsys):
    paths = [tmp_path / "stated.csv", tmp_path / "coded.csv"]
    paths[0].write_text("code,title,parent\nX,Food,\nbr,Bread,X\n")
    paths[1].write_text(listing([2, 21, 211, 212]))
    assert read_label_file(paths).parents == {"br": "X", "21": "2", "211": "21", "212": "21"}
    paths[1].write_text(listing([200, 201, 202, 400, 401]))
    with command_line_messages():
        assert read_label_file(paths).parents == {"br": "X"}
    assert "coded.csv a parent column" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("below", "labels"),
    [
        ([[], ["Source:", "ILO 2012"], ["*", "Revised in 2020"]], set()),
        ([[], ["(1)", "Revised"], ["*", "New"], ["See the manual"]], set()),
        ([[], ["OTHER", "Anything else"]], {"OTHER"}),
        ([["*", "Anything else"]], {"*"}),
    ],
)
def test_footnotes_in_two_cells_are_no_labels(tmp_path, below, labels):
    rows = [["Code", "Title"], ["1111", "Legislators"], ["2111", "Physicists"], *below]
    assert read_label_file([workbook(tmp_path / "a.xlsx", all=rows)]).leaves == {"1111", "2111"} | labels


@pytest.mark.parametrize(
    "content",
    [
        "ISIC Rev.4 structure\n\n0111 Cereals and oil seeds\n0112 Rice\n0211 Forest\n",
        "0111 Cereals\n     and oil seeds\n0112 Rice\n0211 Forest\n",
        "# codes\n0111 Cereals and oil seeds\n0112 Rice\n# section two\n0211 Forest\n",
        "Our own codes\n0111 - Cereals\n  and oil\n  seeds\n0112 - Rice\n0211 - Forest\nSource: ILO\n",
    ],
)
def test_a_short_list_with_a_title_a_wrapped_line_or_a_comment(read, content):
    assert read(content, "a.txt").texts == {"0111": "Cereals and oil seeds", "0112": "Rice", "0211": "Forest"}


def test_lines_that_may_be_names_or_codes_are_settled_by_flags_or_by_the_labels_in_use(read, tmp_path):
    names = ["7 up", "green tea", "3 bean salad"]
    with pytest.raises(ValueError, match="line 2, 'green tea'.*--label-file-delimiter tab --label-file-header-row 0"):
        read("\n".join(names), "a.txt")
    assert read_label_file([tmp_path / "a.txt"], Reading(delimiter="\t", header_row=0)).leaves == set(names)
    assert read("\n".join(names), "a.txt", labels={"7 up"}).leaves == set(names)
