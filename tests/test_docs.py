"""Runs every Python snippet and `hf-mixradix` line of the manual, with tiny models under the real models' names."""

import re
import shlex
import shutil

import pytest
import transformers as tf
from click.testing import CliRunner

from hf_mixradix.cli.main import main
from tests.helpers import ROOT, save_backbone, text_of, tokenizer

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), ROOT / "model_cards/README.md"]
SNIPPET = re.compile(r"^```(python|sh)\n(.*?)^```", re.DOTALL | re.MULTILINE)


def runnable(page):
    return [
        (language, code)
        for language, code in SNIPPET.findall(page.read_text())
        if language == "python" or "hf-mixradix " in code
    ]


@pytest.mark.parametrize("page", list(filter(runnable, PAGES)), ids=lambda page: page.name)
def test_snippets_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_backbone("sentence-transformers/all-MiniLM-L6-v2")
    config = tf.GPT2Config(
        vocab_size=100, n_positions=16, n_embd=8, n_layer=1, n_head=1, bos_token_id=2, eos_token_id=3
    )
    for part in (tf.GPT2LMHeadModel(config), tokenizer()):
        part.save_pretrained("distilbert/distilgpt2")
    for name in ("jobs.csv", "test.csv", "new.csv"):
        (tmp_path / name).write_text(
            "text,label\n" + "".join(f"{text_of(i % 4, i % 3)},job {i % 4}\n" for i in range(12))
        )
    shutil.copytree(ROOT / "examples/jobs", "examples/jobs")
    names = {}
    for language, code in runnable(page):
        if language == "python":
            exec(compile(code, page.name, "exec"), names)
        for line in re.findall(r"^hf-mixradix (.*)", code, re.MULTILINE):
            result = CliRunner().invoke(
                main, shlex.split(line, comments=True) + ["--steps", "2"] * line.startswith("demo")
            )
            assert result.exit_code == 0, (line, result.output, result.exception)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
