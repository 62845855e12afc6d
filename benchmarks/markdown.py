"""Rows of results as a Markdown table, with a caption that says where they came from."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from .results import Row, Run, Value, read_results, results_path

Grid = list[list[str]]
"""A table's cells, line by line. The first line is the header."""


def cell(value: Value) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, int):
        return f"{value:,}"
    return f"{value:,f}"


def markdown_table(grid: Grid) -> str:
    header, *body = ["| " + " | ".join(cells) + " |" for cells in grid]
    rule = "|" + "---|" * len(grid[0])
    return "\n".join([header, rule, *body])


def caption(rows: Sequence[Row]) -> str:
    """Name the command, hardware and commit of each run that measured some of these rows."""
    runs_by_setting: dict[str, list[Run]] = {}
    for run in dict.fromkeys(row.run for row in rows):
        runs_by_setting.setdefault(f"on {run.hardware}, at commit {run.commit}", []).append(run)
    sentences = []
    for setting, runs in runs_by_setting.items():
        commands = dict.fromkeys(f"`{run.command}`" for run in runs)
        sentences.append(f"{', '.join(commands)} {setting}.")
        sentences.extend(run.note for run in runs if run.note)
    return " ".join(sentences)


@dataclass(frozen=True)
class Table:
    """A view of one results file. Its headers are that file's column names.

    Args:
        results: The file's name, without `.json`.
        labels: The leading columns, which say what a line is about.
        figures: The columns after them.
        where: For some columns, the values whose rows are shown.
        pair: A column such as `batch`. Rows with the same `labels` share a line, with figures written as `a / b`.
        transposed: Whether each row becomes a column, which suits a few rows with many figures.
    """

    results: str
    labels: Sequence[str]
    figures: Sequence[str]
    where: Mapping[str, Collection[Value]] = field(default_factory=dict)
    pair: str | None = None
    transposed: bool = False

    def render(self) -> str:
        rows = [row for row in read_results(results_path(self.results)) if self._shows(row)]
        grid = [[*self.labels, *self.figures]]
        for labels, group in self._grouped(rows).items():
            grid.append([*labels, *(self._figure(column, group, rows) for column in self.figures)])
        if self.transposed:
            grid = [list(cells) for cells in zip(*grid, strict=True)]
        text = caption(rows)
        if self.pair is not None:
            paired_values = " / ".join(map(cell, self._paired_values(rows)))
            text = f"Pairs are for {self.pair}: {paired_values}. {text}"
        return f"{markdown_table(grid)}\n\n<sub>{text}</sub>"

    def _shows(self, row: Row) -> bool:
        return all(row.values[column] in allowed for column, allowed in self.where.items())

    def _grouped(self, rows: Sequence[Row]) -> dict[tuple[str, ...], list[Row]]:
        """Return the rows of each line, by the line's labels."""
        groups: dict[tuple[str, ...], list[Row]] = {}
        for row in rows:
            labels = tuple(cell(row.values.get(column, "")) for column in self.labels)
            groups.setdefault(labels, []).append(row)
        return groups

    def _paired_values(self, rows: Sequence[Row]) -> list[Value]:
        return list(dict.fromkeys(row.values[self.pair] for row in rows))

    def _figure(self, column: str, group: Sequence[Row], all_rows: Sequence[Row]) -> str:
        """Return one cell of the line that shows `group`. What was not measured is empty, or `-` in a pair."""
        if self.pair is None:
            (row,) = group
            return cell(row.values.get(column, ""))
        measured = {row.values[self.pair]: row.values[column] for row in group if column in row.values}
        if not measured:
            return ""
        return " / ".join(cell(measured.get(value, "-")) for value in self._paired_values(all_rows))
