"""The commands and their options. Each imports its work when it runs, so that help and usage errors need no torch."""

import dataclasses
import functools
import json
from pathlib import Path
from typing import TYPE_CHECKING

import click

from .. import __version__
from ..heads.digit_sizes import MAX_LOSS
from ..messages import warn
from ..recipe.options import FitOptions
from ..tables.answers import entered_rows, refuse_decisions
from ..tables.columns import Columns
from ..tables.examples import Examples
from ..tables.files import check_free, check_output
from ..tables.formats.source import Reading
from ..tables.reading import InputTable
from ..tables.revision import read_revision
from .code_book import CodeBookFiles, code_book_options
from .group import CommandGroup
from .options import (
    FRACTION,
    INPUT_FILE,
    INPUT_HELP,
    OUTPUT_FILE,
    OUTPUT_FOLDER,
    POSITIVE,
    files_option,
    fit_options,
    output_dir_option,
    overwrite_option,
    table_options,
)
from .process import loading, run_in_own_process
from .training_files import TrainingSources

if TYPE_CHECKING:
    from ..serving.predictor import Predictor

OUTPUT_SUFFIXES = (".jsonl", ".csv", ".parquet", ".xlsx")
LISTED_SUFFIXES = f"{', '.join(OUTPUT_SUFFIXES[:-1])} or {OUTPUT_SUFFIXES[-1]}"

Paths = tuple[Path, ...]


def run() -> None:
    """Run the command as a program. Call `main` instead from within another one."""
    run_in_own_process(main, "hf-mixradix")


def _load_predictor(source: str) -> "Predictor":
    with loading():
        from .predictor import Predictor, quiet_libraries

        quiet_libraries()
        return Predictor(source)


def _validation_table(files: Paths, columns: Columns, reading: Reading) -> InputTable | None:
    return InputTable(files, dataclasses.replace(columns, others=True), reading, refuse_decisions) if files else None


def _check_suffix(output_file: Path | None) -> None:
    if output_file and output_file.suffix.lower() not in OUTPUT_SUFFIXES:
        raise ValueError(f"--output-file is {output_file}, but must end in {LISTED_SUFFIXES}")


@click.group(cls=CommandGroup, context_settings={"show_default": True, "help_option_names": ["-h", "--help"]})
@click.version_option(__version__)
@click.option("--traceback", is_flag=True, help="Show where in the code an error arose.")
def main(traceback: bool) -> None:
    """Train, run and convert Transformers models that choose among very many labels."""


@main.command()
@click.argument("num_labels", type=click.IntRange(min=2))
@click.option("--hidden-size", type=POSITIVE, default=384, help="The width of the backbone's features.")
def plan(num_labels: int, hidden_size: int) -> None:
    """Show the heads for NUM_LABELS labels, beside a flat one."""
    from .plan import plan_table

    click.echo(plan_table(num_labels, hidden_size))


@main.command()
@files_option("train", INPUT_HELP)
@files_option("validation", "The default is a part of the training rows.")
@click.option("--dataset", help="A data set on the Hub, in place of files.")
@table_options(labelled=True)
@code_book_options
@output_dir_option
@fit_options
@click.option("--resume", is_flag=True, help="Go on from the last whole checkpoint in the output folder.")
@overwrite_option
@click.option("--push-to-hub", metavar="USER/NAME", help="Upload the trained model to this repository.")
@click.option("--private", is_flag=True, help="Make a new repository private, whatever its owner's default.")
def train(
    train_files: Paths,
    validation_files: Paths,
    dataset: str | None,
    columns: Columns,
    reading: Reading,
    code_book: CodeBookFiles | None,
    output_dir: Path,
    options: FitOptions,
    resume: bool,
    overwrite: bool,
    push_to_hub: str | None,
    private: bool,
) -> None:
    """Train a classifier of texts or images."""
    if (train_files and dataset) or not (train_files or dataset or code_book):
        raise click.UsageError("give either --train-file or --dataset, or only a --label-file")
    if private and not push_to_hub:
        warn("--private is not used, as there is no --push-to-hub.")
    check_free(output_dir, overwrite or resume, " or --resume")
    files = TrainingSources(train_files, validation_files, dataset, code_book, columns, reading).read()
    with loading():
        from .train import train_and_save

    summary = train_and_save(files, options, output_dir, resume, push_to_hub, private)
    if summary:
        click.echo(summary)


@main.command()
@files_option("train", INPUT_HELP, required=True)
@click.option("--output-file", type=OUTPUT_FILE, required=True, help=f"A {LISTED_SUFFIXES} file.")
@table_options(labelled=True)
@code_book_options
@click.option("--model", help="The frozen backbone beside n-grams. 'ngrams' alone is quicker, and finds less.")
@overwrite_option
def audit(
    train_files: Paths,
    output_file: Path,
    columns: Columns,
    reading: Reading,
    code_book: CodeBookFiles | None,
    model: str | None,
    overwrite: bool,
) -> None:
    """Write a training file's rows with a suggested label, the most doubtful first."""
    check_output(output_file, train_files, overwrite)
    _check_suffix(output_file)
    table = InputTable(train_files, dataclasses.replace(columns, others=True), reading)
    rows = list(table)
    examples = dataclasses.replace(Examples.of(rows), are_images=table.path.is_dir())
    label_file = code_book.read(examples.counts().keys()) if code_book else None
    if label_file:
        label_file.check_has(examples.counts().keys(), "the training rows")
    with loading():
        from .audit import audit_rows

    click.echo(audit_rows(table, rows, examples, label_file, FitOptions(model=model), output_file))


@main.command()
@click.argument("model")
@files_option("train", f"Corrected rows, or a filled-in file of predict. {INPUT_HELP}")
@files_option("validation", "A fair sample of other rows, for new thresholds.")
@table_options(labelled=True)
@code_book_options
@click.option("--retire", metavar="LABEL", multiple=True, help="Never predict this label again. It can be repeated.")
@click.option("--recode", type=INPUT_FILE, help="A revision's table, with the columns old and new.")
@output_dir_option
@overwrite_option
def update(
    model: str,
    train_files: Paths,
    validation_files: Paths,
    columns: Columns,
    reading: Reading,
    code_book: CodeBookFiles | None,
    retire: tuple[str, ...],
    recode: Path | None,
    output_dir: Path,
    overwrite: bool,
) -> None:
    """Teach MODEL corrections, new codes, retired and revised ones, without its training file."""
    if not (train_files or validation_files or code_book or retire or recode):
        raise click.UsageError("give --train-file, --label-file, --retire, --recode or --validation-file")
    check_free(output_dir, overwrite)
    revision = read_revision(recode, reading.encoding) if recode else []
    validation = _validation_table(validation_files, dataclasses.replace(columns, lenient=bool(train_files)), reading)
    predictor = _load_predictor(model)
    config = predictor.model.config
    corrections = None
    if train_files:
        sift = functools.partial(entered_rows, texts=config.code_book.texts, parents=config.code_book.parents)
        columns = dataclasses.replace(columns, others=True, takes_decisions=True)
        corrections = InputTable(train_files, columns, reading, sift)
    codes = config.label2id.keys() - {old for old, _ in revision} | {new for _, new in revision}
    label_file = code_book.read(codes).keeping_titles(config.code_book.texts) if code_book else None
    from .update import update_and_save

    click.echo(update_and_save(predictor, corrections, validation, label_file, retire, revision, output_dir))


@main.command()
@click.argument("model")
@files_option("validation", "A fair sample of unseen rows, for the size and new thresholds.")
@table_options(labelled=True)
@click.option(
    "--max-loss",
    type=FRACTION,
    help=f"The share of accuracy that may be lost on those rows. The default is {MAX_LOSS}.",
)
@click.option("--bits", type=click.FloatRange(0.5, 6), help="Choose the size: the mean for a label or token weight.")
@output_dir_option
@overwrite_option
def compress(
    model: str,
    validation_files: Paths,
    columns: Columns,
    reading: Reading,
    max_loss: float | None,
    bits: float | None,
    output_dir: Path,
    overwrite: bool,
) -> None:
    """Write MODEL's label rows, n-grams and token table as digits, in a fraction of the bytes."""
    if max_loss and (bits or not validation_files):
        raise click.UsageError("--max-loss chooses the size on a --validation-file, so give one, and no --bits")
    check_free(output_dir, overwrite)
    validation = _validation_table(validation_files, columns, reading)
    predictor = _load_predictor(model)
    from .compress import compress_and_save

    click.echo(compress_and_save(predictor, validation, max_loss, bits, output_dir))


@main.command()
@click.argument("model")
@files_option("input", INPUT_HELP, required=True)
@table_options(labelled=True)
@click.option("--report", type=OUTPUT_FILE, help="Write a self-contained HTML page here.")
@overwrite_option
def evaluate(
    model: str, input_files: Paths, columns: Columns, reading: Reading, report: Path | None, overwrite: bool
) -> None:
    """Print MODEL's accuracy on a labelled file, as JSON."""
    check_output(report, input_files, overwrite)
    predictor = _load_predictor(model)
    from .evaluate import evaluate_file

    metrics = evaluate_file(predictor, InputTable(input_files, columns, reading), report)
    click.echo(json.dumps(metrics, indent=1))


@main.command()
@click.argument("model")
@files_option("input", INPUT_HELP, required=True)
@click.option(
    "--output-file", type=OUTPUT_FILE, help=f"A {LISTED_SUFFIXES} file. The default is JSON Lines on standard output."
)
@table_options(labelled=False)
@click.option("--top-k", type=POSITIVE, default=5, help="Labels for each row.")
@click.option(
    "--precision", type=FRACTION, help="Add a decision where this share of them is sure to be right, such as 0.95."
)
@click.option("--back-off", is_flag=True, help="Where no label is sure enough, decide on its deepest parent that is.")
@click.option("--explain", is_flag=True, help="Add the words that count most for each row's first label.")
@overwrite_option
def predict(
    model: str,
    input_files: Paths,
    output_file: Path | None,
    columns: Columns,
    reading: Reading,
    top_k: int,
    precision: float | None,
    back_off: bool,
    explain: bool,
    overwrite: bool,
) -> None:
    """Write MODEL's best labels beside each row of a file, in order."""
    check_output(output_file, input_files, overwrite)
    if back_off and precision is None:
        raise click.UsageError("--back-off changes only decisions, so give --precision too")
    _check_suffix(output_file)
    predictor = _load_predictor(model)
    from .predict import predict_file

    table = InputTable(input_files, dataclasses.replace(columns, others=True), reading)
    predict_file(predictor, table, output_file, top_k, precision, back_off, explain)


@main.command()
@click.argument("model")
@output_dir_option
@files_option("calibration", "Usual input texts. A language model can do without.", path_type=INPUT_FILE)
@table_options(labelled=False)
@click.option(
    "--agreement", type=click.FloatRange(0, 1, min_open=True), default=0.995, help="With the original's top label."
)
@overwrite_option
def convert(
    model: str,
    output_dir: Path,
    calibration_files: Paths,
    columns: Columns,
    reading: Reading,
    agreement: float,
    overwrite: bool,
) -> None:
    """Convert MODEL, a trained flat text classifier or causal language model."""
    check_free(output_dir, overwrite)
    texts = None
    if calibration_files:
        texts = [row.text for row in InputTable(calibration_files, columns, reading) if row.text.strip()]
    from ..recipe.deploying import convert_saved_model
    from .predictor import quiet_libraries

    quiet_libraries()
    converted = convert_saved_model(model, output_dir, texts, agreement)
    click.echo(f"Saved {output_dir}. {converted.conversion_report}")


@main.command()
@click.argument("model")
@click.option("--output-dir", type=OUTPUT_FOLDER, help="For the graph, the tokenizer, the labels and the thresholds.")
@click.option("--output-file", type=OUTPUT_FILE, help="For the graph alone, with the label names in a file beside it.")
@click.option("--top-k", type=POSITIVE, default=5, help="Labels for each input.")
@overwrite_option
def export(model: str, output_dir: Path | None, output_file: Path | None, top_k: int, overwrite: bool) -> None:
    """Export MODEL and its search as ONNX."""
    if bool(output_dir) == bool(output_file):
        raise click.UsageError("give either --output-dir or --output-file")
    if output_dir:
        check_free(output_dir, overwrite)
    if output_file:
        check_free(output_file, overwrite)
        check_free(output_file.with_suffix(".labels.json"), overwrite)
    from ..recipe.deploying import export_saved_model
    from .predictor import quiet_libraries

    quiet_libraries()
    export_saved_model(model, output_dir, output_file, top_k)


@main.command()
@click.option("--tokens", type=POSITIVE, default=64_000, help="For each of the two language models.")
@click.option("--steps", type=POSITIVE, default=3000, help="For each of the two models of directions.")
@click.option("--names", type=click.IntRange(min=2), help="Learn only this many character names, and not all.")
def demo(tokens: int, steps: int, names: int | None) -> None:
    """Train a language model of digits beside a stock one, then two classifiers. It needs no download."""
    from ..demo import run_demo

    run_demo(tokens, steps, names)
