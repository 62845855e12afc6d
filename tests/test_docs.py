"""The manual is true: its snippets run, its links lead somewhere, and its tables show the benchmarks' results."""

import re
import shlex
import shutil
from pathlib import Path

import pandas
import pytest
import transformers as tf
from click.testing import CliRunner

from benchmarks.tables import HEADLINES, MARKED_TABLE, TABLES, with_current_tables
from hf_mixradix.cli.main import main
from hf_mixradix.recipe import auditing, splitting
from hf_mixradix.recipe.options import DEFAULT_MODEL, MULTILINGUAL_MODEL
from tests.helpers import ROOT, save_backbone, text_of, tokenizer

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), ROOT / "model_cards/README.md"]
SNIPPET = re.compile(r"^```(python|sh)\n(.*?)^```", re.DOTALL | re.MULTILINE)
COMMAND = re.compile(r"^hf-mixradix (.*)", re.MULTILINE)
LOCAL_LINK = re.compile(r"\]\((?!http)([^)#]*)#?([^)]*)\)")
HEADING = re.compile(r"^#+ (.*)", re.MULTILINE)


def runnable_snippets(page):
    snippets = SNIPPET.findall(page.read_text())
    return [(language, code) for language, code in snippets if language == "python" or "hf-mixradix " in code]


def write_what_snippets_read():
    """Fill the working directory with small tables, and with tiny models under the real models' names."""
    save_backbone(DEFAULT_MODEL)
    save_backbone(MULTILINGUAL_MODEL)
    config = tf.GPT2Config(
        vocab_size=100, n_positions=16, n_embd=8, n_layer=1, n_head=1, bos_token_id=2, eos_token_id=3
    )
    tf.GPT2LMHeadModel(config).save_pretrained("distilbert/distilgpt2")
    tokenizer().save_pretrained("distilbert/distilgpt2")
    rows = "".join(f"{text_of(i % 4, i % 3)},job {i % 4}\n" for i in range(12))
    for name in ("jobs.csv", "test.csv", "new.csv"):
        Path(name).write_text("text,label\n" + rows)
    shutil.copytree(ROOT / "examples/jobs", "examples/jobs")


def run_command(line):
    words = shlex.split(line, comments=True)
    if words[0] == "demo":
        words += ["--tokens", "1", "--steps", "2", "--names", "50"]
    result = CliRunner().invoke(main, words)
    assert result.exit_code == 0, (line, result.output, result.exception)


@pytest.mark.parametrize("page", list(filter(runnable_snippets, PAGES)), ids=lambda page: page.name)
def test_snippets_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(splitting, "ENOUGH_MEASURED", 1)  # One fold, and not eight.
    monkeypatch.setattr(auditing, "FOLDS", 2)
    write_what_snippets_read()
    namespace = {}
    for language, code in runnable_snippets(page):
        if language == "python":
            exec(compile(code, page.name, "exec"), namespace)
        for line in COMMAND.findall(code):
            run_command(line)
    if page.name == "tutorial.md":
        check_the_tutorials_months()


def check_the_tutorials_months():
    def ruled(month):
        table = pandas.read_excel(f"{month}.xlsx", dtype=str, keep_default_na=False)
        return {row.text: (row.decision, row.ruling) for row in table.itertuples() if row.ruling}

    assert ruled("february") == {
        "PASTRY  CHEF": ("0120", "correction"),
        "Drone operator": ("0460", "correction"),
        "Driver": ("04", "correction"),
        "n/a": ("", "never"),
        "Carpenters": ("0330", "title"),
    }
    assert ruled("march") == {
        "Pastry chef": ("0125", "correction"),
        "research fellow": ("0550", "correction"),
        "N/A": ("", "never"),
        "Tram drivers": ("0422", "title"),
        "Drone operator": ("0460", "correction"),
    }


def anchors(page):
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in HEADING.findall(page.read_text())]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in LOCAL_LINK.findall(page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            assert anchor in anchors(path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_tables_show_the_results_files(page):
    text = page.read_text()
    assert text == with_current_tables(text), "edit benchmarks/results/ by running a benchmark, then run `make tables`"


def test_every_table_stands_in_exactly_one_place():
    shown = [name for page in PAGES for name in MARKED_TABLE.findall(page.read_text())]
    assert sorted(shown) == sorted([*TABLES, *HEADLINES])
