"""Rewrite the manual's tables of figures from the results files: `python -m benchmarks.tables`.

In a page, a table stands between the lines `<!-- table: NAME -->` and `<!-- end of table -->`.
"""

import re
from pathlib import Path

from . import headlines
from .markdown import Table

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
MARKED_TABLE = re.compile(r"^<!-- table: (\S+) -->\n.*?^<!-- end of table -->$", re.DOTALL | re.MULTILINE)

HEADLINES = {
    "headline-vocabulary": headlines.from_scratch,
    "headline-text": headlines.text_to_label,
    "headline-other": headlines.other_gains,
}
TEXT_COSTS = ["training, CPU s", "µs a text, in bulk", "µs for one text", "µs a text, file to file", "MB"]
MAIN_SYSTEMS = ["default", "ngrams", "pecos", "pecos-quick"]
TABLE_SIZES = ["table's trained weights", "table, MB"]
TABLES = {
    # docs/benchmarks.md
    "words": Table(
        "words",
        labels=["system", "seeds"],
        figures=["test perplexity", "range over seeds", "CPU s", "times as fast", *TABLE_SIZES],
    ),
    "next-item": Table(
        "next_item",
        labels=["data", "system", "seeds"],
        figures=[
            "Recall@10",
            "NDCG@10",
            "Recall@10, refitted",
            "NDCG@10, refitted",
            "CPU s",
            *TABLE_SIZES,
        ],
    ),
    "many-tokens": Table(
        "many_tokens",
        labels=["tokens"],
        figures=[
            "model, MB",
            "peak memory in training, GB",
            "before the first step, CPU s",
            "a step, CPU ms",
            "the best ten, ms",
            "of the exact ten found, %",
            "mean error of the top log-probability",
            "of the ten in the right topic, %",
            "from 64 tokens to the best ten unseen, ms",
        ],
        transposed=True,
    ),
    "accuracy": Table(
        "accuracy",
        labels=["data", "head", "seeds"],
        figures=["top-1", "top-5", "exact top-1", "exact top-5", "calibration error", "MB", "beam width"],
    ),
    "accuracy-losses": Table(
        "accuracy-losses", labels=["data", "head"], figures=["top-1", "top-5", "calibration error", "ms a step"]
    ),
    "fine-tuning": Table("fine_tuning", labels=["data", "head"], figures=["top-1"]),
    "search-accuracy": Table(
        "search",
        labels=["data", "labels"],
        figures=[
            "top-1",
            "exact top-1",
            "top-5",
            "exact top-5",
            "agreement, %",
            "agreement on OOD inputs, %",
            "agreement before settle_beam, %",
            "probability error",
            "placement, s",
        ],
        where={"batch": [1]},
        transposed=True,
    ),
    "search-speed": Table(
        "search",
        labels=["data", "labels"],
        figures=[
            "ms",
            "times as fast as best flat",
            "times as fast as nn.Linear",
            "times as fast as best flat, on OOD inputs",
            "ms before settle_beam",
        ],
        pair="batch",
        transposed=True,
    ),
    "search-top-100": Table(
        "search-top-100",
        labels=["data", "labels", "found, %", "found on OOD inputs, %"],
        figures=["ms", "times as fast as best flat", "times as fast as nn.Linear"],
        pair="batch",
        transposed=True,
    ),
    "search-small": Table(
        "search-small", labels=["labels"], figures=["ms", "times as fast as flat"], pair="batch", transposed=True
    ),
    "peers": Table("peers", labels=["data", "method", "top-1"], figures=["ms"], pair="batch"),
    "speed-training": Table(
        "speed-training",
        labels=["labels", "hidden size"],
        figures=[
            "our step, ms",
            "times as fast as flat",
            "times as fast as adaptive",
            "times as fast as sampled-4096",
            "times as fast as sampled-1024",
            "our peak memory, MB",
            "share of flat's memory",
        ],
        transposed=True,
    ),
    "speed-ten-million": Table("speed-ten-million", labels=["labels"], figures=["placement, CPU s", "peak memory, GB"]),
    "distributed": Table("distributed", labels=["labels"], figures=["MB sent a step", "ms a step"], pair="head"),
    "whole-model": Table("whole_model", labels=["call"], figures=["times as fast as flat"], pair="data"),
    "conversion-language-model": Table(
        "conversion-language-model",
        labels=["model"],
        figures=[
            "agreement on wikitext2, %",
            "agreement on Python's manual, %",
            "worst total variation",
            "greedy generate, times as fast",
            "sampled generate, times as fast",
            "the head at batch 1, times as fast",
            "the head at batch 64, times as fast",
            "conversion, minutes",
        ],
        transposed=True,
    ),
    "conversion-added-labels": Table(
        "conversion-added-labels", labels=["head"], figures=["old labels, before", "old labels, after", "new labels"]
    ),
    "coverage-classifiers": Table(
        "coverage-classifiers", labels=["task"], figures=["pass with the stock head", "pass with ours"], transposed=True
    ),
    "coverage-causal": Table("coverage-causal", labels=["outcome"], figures=["model types"], transposed=True),
    # docs/text-benchmarks.md
    "text-single-label": Table(
        "text",
        labels=["data", "system"],
        figures=["top-1", "top-5", *TEXT_COSTS],
        where={"data": ["banking77", "onet", "icd10cm", "geonames"], "system": MAIN_SYSTEMS},
    ),
    "text-multi-label": Table(
        "text",
        labels=["data", "system"],
        figures=["P@1", "PSP@5", *TEXT_COSTS],
        where={"data": ["tib", "wiki_categories"], "system": MAIN_SYSTEMS},
    ),
    "text-other-systems": Table(
        "text",
        labels=["data", "system"],
        figures=["top-1", "top-5", "P@1", "PSP@5", "training, CPU s", "µs a text, in bulk", "µs for one text", "MB"],
        where={"system": ["ngrams-quick", "frozen", "omikuji", "fasttext", "fasttext-quantized", "stock"]},
    ),
    "text-melo": Table(
        "text",
        labels=["data", "system"],
        figures=["top-1", "top-5", "training, CPU s", "MB"],
        where={"data": ["melo_de", "melo_pl"]},
    ),
    "many-rows": Table("many_rows", labels=["examples"], figures=["file, MB", "model, MB", "peak memory, MB"]),
    # docs/speed.md
    "default-speed": Table(
        "default_speed",
        labels=["data", "system"],
        figures=[
            "top-1",
            "top-5",
            "µs a text, in bulk",
            "times as fast in bulk",
            "µs for one text",
            "times as fast for one",
            "MB",
            "decisions unlike fp32's",
        ],
    ),
    # docs/actions.md
    "chain-speed": Table(
        "chain_speed",
        labels=["labels", "training", "top-5, %", "flat top-5, %"],
        figures=["top-5, µs", "flat top-5, µs", "sample, µs", "flat sample, µs"],
        pair="batch",
    ),
    "directions": Table(
        "directions",
        labels=["head", "outputs", "parameters"],
        figures=["exact, %", "mean error, degrees"],
        pair="noise",
    ),
    "rotation": Table(
        "rotation",
        labels=["head", "parameters"],
        figures=["exact, %", "median error, degrees", "mean error, degrees"],
        pair="steps",
    ),
    "controller": Table("controller", labels=["head"], figures=["test log-loss, nats", "parameters"]),
    # docs/compression.md
    "compression-model": Table(
        "compression-model",
        labels=["data"],
        figures=["MB", "top-1", "µs for one text", "µs a text, in bulk", "CPU s to compress"],
        pair="model",
    ),
    "compression-head": Table(
        "compression-head",
        labels=["data", "rank", "size"],
        figures=["MB", "times smaller than flat", "top-1", "OPQ's top-1"],
    ),
    "compression-memory": Table(
        "compression-memory",
        labels=["labels", "size"],
        figures=["file, MB", "resident, MB", "peak, MB", "top-1", "top-5", "ms for one input", "ms an input, in bulk"],
    ),
    # docs/deployment.md
    "serving": Table(
        "serving",
        labels=["workers", "texts a request", "clients"],
        figures=["requests a second", "texts a second", "median ms", "99th percentile ms"],
    ),
    # docs/deciding.md
    "decisions": Table(
        "decisions",
        labels=["data", "model"],
        figures=[
            "calibration error",
            "decided, %",
            "of those, right, %",
            "promises broken, % (5 allowed)",
            "another set's texts decided, %",
            "random letters decided, %",
        ],
        transposed=True,
    ),
    "promises": Table(
        "promises",
        labels=["data", "population", "model", "draws"],
        figures=[
            "top-1",
            "printed less true, least",
            "printed less true, most",
            "promises",
            "broken",
            "draws with one broken, %",
            "decided at 0.8, %",
        ],
    ),
    "update": Table(
        "update",
        labels=["data", "model"],
        figures=["top-1, all labels", "top-1, old labels", "top-1, new labels", "CPU s"],
    ),
    # docs/corrections.md
    "monthly-corrections": Table(
        "monthly-corrections", labels=["corrections"], figures=["obeyed, %", "top-1 before", "top-1 after"]
    ),
    "monthly-groups": Table("monthly-groups", labels=["those rows"], figures=["top-1", "group right"]),
    "monthly-revision": Table(
        "monthly-revision", labels=["model"], figures=["top-1", "of merged codes", "of split codes"]
    ),
    "monthly-explanations": Table(
        "monthly-explanations",
        labels=["model", "texts"],
        figures=["mean score", "without the first word named", "without another"],
    ),
    "audit": Table(
        "audit",
        labels=["data", "model", "changed to"],
        figures=["audit", "cleanlab's quality scores", "cleanlab's issues", "suggestion right"],
    ),
    # docs/compression.md
    "token-tables-language": Table(
        "token_tables-language",
        labels=["backbone", "data"],
        figures=["MB", "perplexity", "rise, %", "CPU ms a generated token", "CPU s to compress"],
        pair="model",
    ),
    "token-tables-encoder": Table(
        "token_tables-encoder",
        labels=["backbone", "data"],
        figures=["MB", "top-1", "cosine on melo_de, %", "cosine on melo_pl, %", "CPU s to compress"],
        pair="model",
    ),
    # docs/labels.md
    "label-texts": Table(
        "label_texts",
        labels=["data", "backbone", "examples"],
        figures=["top-1 without texts", "top-1 with texts"],
        where={"examples": ["two a label", "all"]},
    ),
}


def render(name: str) -> str:
    if name in HEADLINES:
        return HEADLINES[name]()
    return TABLES[name].render()


def with_current_tables(page: str) -> str:
    """Return a page's text with each marked table made from the results files."""

    def replacement(match: re.Match[str]) -> str:
        name = match[1]
        return f"<!-- table: {name} -->\n{render(name)}\n<!-- end of table -->"

    return MARKED_TABLE.sub(replacement, page)


def main() -> None:
    for path in PAGES:
        old_text = path.read_text(encoding="utf-8")
        new_text = with_current_tables(old_text)
        if new_text != old_text:
            path.write_text(new_text, encoding="utf-8")
            print(f"updated {path.relative_to(ROOT)}")


if __name__ == "__main__":
    main()
