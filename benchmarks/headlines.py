"""The README's tables, which draw on several results files and work out their ratios."""

from .markdown import cell, markdown_table
from .results import Row, Value, read_results, results_path

TEXT_JOBS = {
    "onet": "job title to 999 occupations",
    "icd10cm": "diagnosis to 12,397 medical codes",
    "geonames": "spelling to 72,834 places",
    "tib": "title to several of 41,218 subjects",
    "wiki_categories": "article to several of 104,343 categories",
}
BULK_TIME = "µs a text, in bulk"


def find_rows(results: str, **key: Value) -> list[Row]:
    rows = read_results(results_path(results))
    return [row for row in rows if key.items() <= row.values.items()]


def figure(results: str, column: str, **key: Value) -> str:
    (row,) = find_rows(results, **key)
    return cell(row.values[column])


def speed_up(ours: Row, peer: Row, column: str) -> str:
    """Return the ratio of two times, or `-` if they come from different runs and so cannot be compared."""
    if ours.run != peer.run:
        return "-"
    return f"{peer.values[column] / ours.values[column]:.1f}x"


def accuracy_and_time(data: str, system: str) -> str:
    rows = find_rows("text", data=data, system=system)
    if not rows:
        return "not measured"
    values = rows[0].values
    accuracy = values["P@1"] if "P@1" in values else values["top-1"]
    return f"{cell(accuracy)}%, {cell(values[BULK_TIME])} µs"


def from_scratch() -> str:
    grid = [["from scratch", "digits", "a row for each token", "peer"]]
    cells = []
    for system in ("digits", "rows", "stock"):
        perplexity = figure("words", "test perplexity", system=system)
        seconds = figure("words", "CPU s", system=system)
        cells.append(f"{perplexity} in {seconds} s; {figure('words', 'table, MB', system=system)} MB")
    grid.append(["the next of 27,201 words: perplexity", *cells[:2], f"stock Trainer: {cells[2]}"])
    for data, count in {"beauty": "12,101", "sports": "18,357"}.items():
        cells = []
        for system in ("digits", "rows", "RecTools"):
            (row,) = find_rows("next_item", data=data, system=system)
            size = f"; {cell(row.values['table, MB'])} MB" if "table, MB" in row.values else ""
            cells.append(f"{cell(row.values['Recall@10'])} in {cell(row.values['CPU s'])} s{size}")
        grid.append([f"the next of {count} items of {data}: Recall@10", *cells[:2], f"RecTools's SASRec: {cells[2]}"])
    return markdown_table(grid)


def text_to_label() -> str:
    grid = [["top-1 accuracy, and time a text", "default model", "n-gram model", "PECOS", "n-grams' speed over PECOS"]]
    for data, job in TEXT_JOBS.items():
        (ngrams,) = find_rows("text", data=data, system="ngrams")
        (pecos,) = find_rows("text", data=data, system="pecos")
        systems = [accuracy_and_time(data, system) for system in ("default", "ngrams", "pecos")]
        grid.append([job, *systems, speed_up(ngrams, pecos, BULK_TIME)])
    return markdown_table(grid)


def decisions() -> list[str]:
    decided = figure("decisions", "decided, %", data="icd10cm", model="default")
    right = figure("decisions", "of those, right, %", data="icd10cm", model="default")
    return ["medical codes at a promised precision of 90%", f"{decided}% decided, {right}% of them right", ""]


def compression() -> list[str]:
    cells = []
    for model in ("compressed", "original"):
        size = figure("compression-model", "MB", data="icd10cm", model=model)
        accuracy = figure("compression-model", "top-1", data="icd10cm", model=model)
        cells.append(f"{size} MB, {accuracy}%")
    return ["the medical n-gram model after `compress`", cells[0], f"before: {cells[1]}"]


def whole_model() -> list[str]:
    calls = [f"forward with top_k=5, batch {size}" for size in (1, 64)]
    ratios = [figure("whole_model", "times as fast as flat", data="geonames", call=call) + "x" for call in calls]
    job = "top-5 of the places with a Transformer, batch 1 / 64"
    return [job, f"{' / '.join(ratios)} as fast", "the same backbone with a flat head"]


def head_search() -> list[str]:
    over_flat = []
    over_indexes = []
    for size in (1, 64):
        over_flat.append(figure("search", "times as fast as best flat", data="geonames", batch=size) + "x")
        (ours,) = find_rows("peers", data="geonames", method="ours", batch=size)
        rows = find_rows("peers", data="geonames", batch=size)
        indexes = [row for row in rows if row.values["method"].startswith(("Faiss", "ScaNN"))]
        fastest = min(indexes, key=lambda row: row.values["ms"])
        over_indexes.append(speed_up(ours, fastest, "ms"))
    peers = f"the best flat layout; {' / '.join(over_indexes)} against ScaNN or Faiss"
    return ["the same search, the head alone", f"{' / '.join(over_flat)} as fast", peers]


def head_training() -> list[str]:
    cells = []
    for head in ("ours", "flat-whitened"):
        accuracy = figure("accuracy-losses", "top-1", data="icd10cm", head=head)
        step = figure("accuracy-losses", "ms a step", data="icd10cm", head=head)
        cells.append(f"{accuracy}%, {step} ms a step")
    return ["training the head alone on the medical codes", cells[0], f"full softmax: {cells[1]}"]


def directions() -> list[str]:
    cells = []
    for head in ("default", "flat, smoothed"):
        accuracy = figure("directions", "exact, %", head=head, noise=0)
        parameters = figure("directions", "parameters", head=head, noise=0)
        cells.append(f"{accuracy}%, {parameters} parameters")
    return ["360 synthetic directions, `chained` head", cells[0], f"flat, with label smoothing: {cells[1]}"]


def other_gains() -> str:
    lines = [decisions(), compression(), whole_model(), head_search(), head_training(), directions()]
    return markdown_table([["job", "ours", "compared with"], *lines])
