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

from rollout.data.cells import answer_text, table_cell
from rollout.errors import RolloutError

logger = logging.getLogger(__name__)
DELIMITERS = ",;\t|"
MOST_TITLE_LINES = 30
TOTALS = ("total", "totals", "subtotal", "grand total", "sum")
_NO_VALUE = r"nan|NaN|#N/A|#DIV/0!|#VALUE!|#REF!|#NAME\?|#NUM!"  # what pandas and spreadsheets leave in a gap
_QUOTED_CELL = re.compile(r'"(?>(?:[^"]|"")*)"')
_LINE = re.compile(r".*\n|.+")
_THOUSANDS_COMMA = re.compile(r"(?<=\d),(?=\d{3}\b)")
IsColumn = Callable[[str], bool]


@dataclass(frozen=True)
class _Table:
    path: Path
    text: str
    header: list[str]
    delimiter: str
    header_line: int
    has_quoted_header: bool

    def is_header(self, cells: list[str]) -> bool:
        return [name.casefold() for name in _names(cells)] == [name.casefold() for name in self.header]

    def records(self, quoted: bool) -> Iterator[tuple[int, list[str]]]:
        """The first line and the cells of each row below the header."""
        reader = csv.reader(
            itertools.islice(_lines(self.text), self.header_line, None),
            delimiter=self.delimiter,
            quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
            strict=True,
            skipinitialspace=True,
        )
        line, width, last_name = self.header_line + 1, len(self.header), self.header[-1].casefold()
        try:
            for cells in reader:
                content = "".join(cells)
                is_header = last_name in content.casefold() and self.is_header(cells)  # of a joined file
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
    path: Path, text: str, is_prompt_column: IsColumn, is_answer_column: IsColumn, usual_delimiter: str
) -> Iterator[tuple[str, dict[str, str]]]:
    csv.field_size_limit(max(csv.field_size_limit(), min(len(text), 2**31 - 1)))
    table = _find_table(path, text, is_prompt_column, is_answer_column, usual_delimiter)
    if quoted := _has_quoting(table):
        _require_no_swallowed_rows(table)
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
    path: Path, text: str, is_prompt_column: IsColumn, is_answer_column: IsColumn, usual_delimiter: str
) -> _Table:
    """The header is a line that names a prompt column. Whatever is above it is a title.

    A title may have such a word between its commas too. So of several such lines, one that also names an
    answer column is preferred, then one that is not spaced like prose, and then the first.
    """
    best, best_rank, has_rows = None, (False, False), False
    for number, line in enumerate(itertools.islice(_lines(text), MOST_TITLE_LINES), start=1):
        splits = {
            delimiter: _names(next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), []))
            for delimiter in usual_delimiter + DELIMITERS
        }
        if delimiters := [key for key, names in splits.items() if any(map(is_prompt_column, names))]:
            delimiter = max(delimiters, key=lambda key: len(splits[key]))
            rank = any(map(is_answer_column, splits[delimiter])), f"{delimiter} " not in line
            is_repeat = best and delimiter == best.delimiter and best.is_header(splits[delimiter])
            is_row = has_rows and best_rank[0]
            if best is None or (rank > best_rank and not (is_repeat or is_row)):
                if best and has_rows:
                    raise RolloutError(
                        f"{path}, line {best.header_line} and line {number} both look like the header. "
                        "Delete any title, or name the columns with data.prompt_key and data.answer_key."
                    )
                best = _Table(path, text, splits[delimiter], delimiter, number, has_quoted_header='"' in line)
                best_rank = rank
                continue
        if best and line.count('"') % 2:  # the next lines are inside a cell
            break
        if best and len(splits[best.delimiter]) == len(best.header) and f"{best.delimiter} " not in line:
            has_rows = True
    if best is None:
        raise RolloutError(
            f"{path} has no header line with a prompt column. Add one, or name it with data.prompt_key."
        )
    named = [name.casefold() for name in best.header if name]
    if repeated := [name for name in named if named.count(name) > 1]:
        raise RolloutError(
            f"{path}, line {best.header_line} has two columns named {repeated[0]!r}. Rename one."
        )
    return best


def _names(cells: list[str]) -> list[str]:
    names = [cell.lstrip("\ufeff").strip() for cell in cells]
    while names and not names[-1]:
        names.pop()
    return names


def _has_quoting(table: _Table) -> bool:
    """Spreadsheets and pandas quote the cells of a TSV file as in CSV. For other writers a quote is text."""
    if table.delimiter != "\t" or table.has_quoted_header or not _has_stray_quotes(table):
        return True
    try:
        list(table.records(quoted=True))
    except RolloutError:
        return False
    return True


def _has_stray_quotes(table: _Table) -> bool:
    """Whether each line is a whole row if quotes are text, and a cell then starts with a lone quote."""
    if '"' not in table.text:  # saves a pass
        return False
    found = False
    try:
        for _, cells in table.records(quoted=False):
            for cell in cells:
                if not _QUOTED_CELL.fullmatch(cell):
                    found = found or cell.startswith('"')
                elif '"' in cell[1:-1]:  # only a writer that quotes doubles them
                    return False
    except RolloutError:
        return False
    return found


def _require_no_swallowed_rows(table: _Table) -> None:
    """A stray quote takes in the lines up to the next one, and the file may still be valid CSV."""
    if '"' not in table.text:  # saves a pass
        return
    lines, delimiter = table.text.split("\n"), table.delimiter
    spans: list[tuple[int, list[str]]] = []
    is_spaced = f"{delimiter} " in lines[table.header_line - 1]
    for line, cells in table.records(quoted=True):
        if breaks := sum(cell.count("\n") for cell in cells):
            spans.append((line, lines[line - 1 : line + breaks]))
        elif not is_spaced and '"' not in lines[line - 1]:
            is_spaced = f"{delimiter} " in lines[line - 1]
    doubtful = [line for line, span in spans if _look_like_rows(span, table, is_spaced)]
    if not doubtful:
        return
    doubt = f"{table.path}, line {doubtful[0]} opens a quote that takes in lines which look like rows."
    # Any line is like a row of one column. And where many cells are quoted, a stray quote soon meets the
    # opening quote of one, which is an error.
    if len(table.header) == 1 or len(spans) > 10 * len(doubtful):
        logger.warning("%s They are read as one cell. If they are rows, quote that cell properly.", doubt)
        return
    raise RolloutError(
        f"{doubt} If they are rows, put quotes around that cell and double the one inside it. "
        "If they are one cell, save the file as JSONL."
    )


def _look_like_rows(lines: list[str], table: _Table, is_spaced: bool) -> bool:
    """Unless the file has spaces after its delimiters, a comma before a space is taken for prose."""
    text = "".join(lines)
    if '""' in text or (table.has_quoted_header and text.count('"') > 2):  # its writer knew how to quote
        return False
    width, delimiter = len(table.header), table.delimiter

    def is_row(line: str) -> bool:
        filled = line.rstrip(f"{delimiter} ")  # its last cells may be empty, or padding
        fewest = 1 + _THOUSANDS_COMMA.sub("", filled).count(delimiter) - filled.count(f"{delimiter} ")
        most = 1 + line.count(delimiter) - (0 if is_spaced else filled.count(f"{delimiter} "))
        return fewest <= width <= most

    rows = [is_row(line) for line in lines if line.strip(f"{delimiter} ")]
    inside, quote, after = lines[-1].rpartition('"')
    ends_as_a_row = is_row(_THOUSANDS_COMMA.sub("", inside) + quote + after)  # as against "#### 1,000"
    return rows[0] and ends_as_a_row and 2 * sum(rows) > len(rows)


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
