"""Reads the rows of a CSV or TSV file, as people and spreadsheets save them."""

import csv
import itertools
import logging
import math
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from rollout.errors import RolloutError
from rollout.tasks.data.cells import answer_text, table_cell

logger = logging.getLogger(__name__)
DELIMITERS = ",;\t|"
MOST_TITLE_LINES = 30
TOTALS = ("total", "totals", "subtotal", "grand total", "sum")
_NO_VALUE = r"nan|NaN|#N/A|#DIV/0!|#VALUE!|#REF!|#NAME\?|#NUM!"  # what pandas and spreadsheets leave in a gap
_QUOTED_CELL = re.compile(r'"(?:[^"]|"")*+"')
_LINE = re.compile(r".*\n|.+")


@dataclass(frozen=True)
class _Table:
    path: Path
    text: str
    header: list[str]
    delimiter: str
    header_line: int
    has_quoted_header: bool

    def records(self, quoted: bool) -> Iterator[tuple[int, list[str]]]:
        """The first line and the cells of each row below the header."""
        reader = csv.reader(
            itertools.islice(_lines(self.text), self.header_line, None),
            delimiter=self.delimiter,
            quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
            strict=True,
            skipinitialspace=True,
        )
        line, width = self.header_line + 1, len(self.header)
        try:
            for cells in reader:
                content = "".join(cells)
                is_header = self.header[-1] in content and _names(cells) == self.header  # of a joined file
                if content.strip() and not is_header:
                    if len(cells) != width and (len(cells) < width or "".join(cells[width:]).strip()):
                        raise RolloutError(
                            f"{self.path}, line {line} has {len(cells)} cells where the header has {width}. "
                            f"Put quotes around any cell with a {self.delimiter!r} or a line break in it."
                        )
                    yield line, cells
                line = self.header_line + reader.line_num + 1
        except csv.Error as error:
            raise RolloutError(
                f"{self.path}, line {line} has a quote that is not closed or not doubled ({error}). "
                "Put quotes around the cell, and double those inside it."
            ) from None


def delimited_rows(
    path: Path, text: str, is_prompt_column: Callable[[str], bool], usual_delimiter: str
) -> Iterator[tuple[str, dict[str, str]]]:
    csv.field_size_limit(max(csv.field_size_limit(), min(len(text), 2**31 - 1)))
    table = _find_table(path, text, is_prompt_column, usual_delimiter)
    quoted = _has_quoting(table)
    _warn_of_gaps(table)
    prompt_columns = [index for index, name in enumerate(table.header) if name and is_prompt_column(name)]
    line, total_line, place = 0, None, f"{path}, line "
    for line, cells in table.records(quoted):
        for index in prompt_columns:
            if cells[index].strip(" :").casefold() in TOTALS:
                total_line = line
        if table.delimiter == ";" or ".0" in "".join(cells):  # else no cell is a number to mark
            cells = [table_cell(cell, table.delimiter) for cell in cells]
        row = dict(zip(table.header, cells, strict=False))
        row.pop("", None)  # columns with no name, such as pandas' index
        yield f"{place}{line}", row
    if total_line == line and _last_row_adds_up(table, quoted):
        raise RolloutError(
            f"{path}, line {line} looks like a spreadsheet's total: it adds up the rows above. "
            "Delete that row, or move it up if it is a prompt."
        )
    if total_line:
        logger.warning("%s, line %d is read as a prompt. Delete it if it is a total.", path, total_line)


def _lines(text: str) -> Iterator[str]:
    return map(re.Match.group, _LINE.finditer(text))


def _find_table(
    path: Path, text: str, is_prompt_column: Callable[[str], bool], usual_delimiter: str
) -> _Table:
    """The header is the first line that names a prompt column. Whatever is above it is a title."""
    for number, line in enumerate(itertools.islice(_lines(text), MOST_TITLE_LINES), start=1):
        splits = {
            delimiter: _names(next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), []))
            for delimiter in usual_delimiter + DELIMITERS
        }
        if delimiters := [key for key, names in splits.items() if any(map(is_prompt_column, names))]:
            delimiter = max(delimiters, key=lambda key: len(splits[key]))
            named = [name.casefold() for name in splits[delimiter] if name]
            if repeated := [name for name in named if named.count(name) > 1]:
                raise RolloutError(
                    f"{path}, line {number} has two columns named {repeated[0]!r}. Rename one."
                )
            return _Table(path, text, splits[delimiter], delimiter, number, has_quoted_header='"' in line)
    raise RolloutError(
        f"{path} has no header line with a prompt column. Add one, or name it with data.prompt_key."
    )


def _names(cells: list[str]) -> list[str]:
    names = [cell.lstrip("\ufeff").strip() for cell in cells]
    while names and not names[-1]:
        names.pop()
    return names


def _has_quoting(table: _Table) -> bool:
    """Spreadsheets and pandas quote the cells of a TSV file as in CSV. For other writers a quote is text."""
    if table.has_quoted_header or not (stray_lines := _stray_quote_lines(table)):
        return True
    try:
        swallowing = [
            line
            for line, cells in table.records(quoted=True)
            if line in stray_lines and any("\n" in cell for cell in cells)
        ]
    except RolloutError:
        return table.delimiter != "\t"
    if swallowing:
        doubt = f"{table.path}, line {swallowing[0]} opens a quote that takes in lines which look like rows."
        if table.delimiter == "\t" and len(table.header) > 1:
            raise RolloutError(
                f"{doubt} If they are rows, put quotes around that cell and double the one inside it. "
                "If they are one cell, save the file as CSV or JSONL."
            )
        logger.warning("%s They are read as one cell. If they are rows, quote that cell properly.", doubt)
    return True


def _stray_quote_lines(table: _Table) -> set[int]:
    """The lines with a cell that starts with a stray quote. Empty unless each line would be a whole row."""
    delimiter = re.escape(table.delimiter)
    stray_quote = rf'(?:^|{delimiter}) *+"(?![^"{delimiter}\n]*+"(?:{delimiter}|$))'
    if '"' not in table.text or not re.search(stray_quote, table.text, re.MULTILINE):  # saves a pass
        return set()
    lines = set()
    try:
        for line, cells in table.records(quoted=False):
            for cell in cells:
                if _QUOTED_CELL.fullmatch(cell):
                    if '"' in cell[1:-1]:  # only a writer that quotes doubles them
                        return set()
                elif cell.startswith('"'):
                    lines.add(line)
    except RolloutError:
        return set()
    return lines


def _warn_of_gaps(table: _Table) -> None:
    delimiter = re.escape(table.delimiter)
    if found := re.search(rf"[{delimiter}\n]({_NO_VALUE})(?![^{delimiter}\n])", table.text):
        line = table.text.count("\n", 0, found.end()) + 1
        logger.warning(
            "%s, line %d has the cell %s, which is read as text. If it stands for a missing answer, mend it.",
            table.path,
            line,
            found[1],
        )


def _last_row_adds_up(table: _Table, quoted: bool) -> bool:
    sums, last = [0.0] * len(table.header), [0.0] * len(table.header)
    for _, cells in table.records(quoted):
        sums = [total + number for total, number in zip(sums, last, strict=True)]
        last = [_number(cell, table.delimiter) for cell in cells[: len(sums)]]
    return any(number and math.isclose(total, number) for total, number in zip(sums, last, strict=True))


def _number(cell: str, delimiter: str) -> float:
    with suppress(ValueError, RolloutError):
        return float((answer_text(table_cell(cell, delimiter)) or "").replace(",", ""))
    return 0.0
