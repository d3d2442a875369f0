"""Splitting the text of a table into rows and cells.

A cell is *quoted* if it is wrapped in double quotes, with every quote inside it doubled. Any other cell is *bare*.
CSV files follow that convention, but TSV files may not. Spreadsheets quote a TSV cell that holds a line break, while
databases and scripts write every cell bare, so that a quote is only text. The rest of the file tells which it is.

Python's csv module can't be used for this, since it does not say whether a cell was quoted.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

_OPENING_QUOTE = re.compile(r' *"')
_QUOTES = re.compile(r'"+')
_SPACES = re.compile(r" *")
_QUOTATION = re.compile(r'"[^"]*[^"\s]"(?!["\w])')  # as at the start of: "Hello" is a greeting
_CURE = (
    "If the quotes only enclose the cell, put the header's names in quotes too. "
    "If they are part of the text, double them, and enclose the cell in another pair."
)


class Cell(NamedTuple):
    """A cell as the file spells it."""

    source: str
    quoted: bool = False

    @property
    def text(self) -> str:
        """Spaces around a cell are padding, but those inside its quotes are kept."""
        text = self.source.strip()
        if self.quoted:
            text = text[1:-1].replace('""', '"')
        return "" if text.isspace() else text

    @property
    def has_separator(self) -> bool:
        """Whether this cell of a TSV file would fall apart without its quotes."""
        return "\n" in self.source or "\t" in self.source

    def as_bare(self) -> "Cell":
        return Cell(self.source)


class Row(NamedTuple):
    line: int  # the line on which the row starts, counted from 1
    cells: list[Cell]


@dataclass(frozen=True)
class Header:
    """The row of a table that names its columns."""

    line: int
    cells: list[Cell]
    delimiter: str
    body_start: int  # the index in the text at which the rows under the header start
    named_columns: int  # how many columns there are up to the last one that has a name

    def fits(self, cells: Sequence[Cell]) -> bool:
        """Whether a row has a cell under every name, and no text beyond the last column."""
        return len(cells) >= self.named_columns and not any(cell.text for cell in cells[len(self.cells) :])


RowSplitter = Callable[[str, Header], Iterator[Row]]


class RowError(ValueError):
    """A row can't be read. The message starts with its line."""

    def __init__(self, line: int, problem: str) -> None:
        super().__init__(f"line {line}: {problem}")


def split_rows(text: str, header: Header) -> Iterator[Row]:
    """Yield the rows under the header."""
    if header.delimiter != "\t" or any(cell.quoted for cell in header.cells):
        return _csv_rows(text, header)
    return _tsv_rows(text, header)


def scan_row(text: str, start: int, delimiter: str) -> tuple[list[Cell], int]:
    """Return the cells of the row at `start`, and where it ends. Every cell that looks quoted is taken to be so."""
    if text.startswith("\ufeff", start):  # Files that were joined have a byte order mark at each seam.
        start += 1
    cell_end = re.compile(rf"[{re.escape(delimiter)}\n]|\Z")
    cells = []
    while True:
        end = _after_closing_quote(text, start)
        quoted = end is not None and cell_end.match(text, end) is not None
        if end is None or not quoted:
            end = next(cell_end.finditer(text, start)).start()
        cells.append(Cell(text[start:end], quoted))
        if not text.startswith(delimiter, end):
            return cells, end
        start = end + 1


def _after_closing_quote(text: str, start: int) -> int | None:
    """If a quote opens at `start` and is closed, return the index after the closing quote and any spaces."""
    opening = _OPENING_QUOTE.match(text, start)
    if opening is None:
        return None
    for quotes in _QUOTES.finditer(text, opening.end()):
        if len(quotes[0]) % 2:  # Doubled quotes are text, so only an odd number of them closes the cell.
            return next(_SPACES.finditer(text, quotes.end())).end()
    return None


def _scan_rows(text: str, header: Header) -> Iterator[Row]:
    line = header.line + 1
    start = header.body_start
    while start < len(text):
        cells, end = scan_row(text, start, header.delimiter)
        yield Row(line, cells)
        line += text.count("\n", start, end) + 1
        start = end + 1


def _csv_rows(text: str, header: Header) -> Iterator[Row]:
    """Read a table that is known to quote its cells."""
    for row in _scan_rows(text, header):
        if any(_is_badly_quoted(cell) for cell in row.cells):
            raise RowError(
                row.line, "unexpected end of a quoted cell. Close its quote, and double every quote inside it."
            )
        yield row


def _is_badly_quoted(cell: Cell) -> bool:
    """A bare cell may start with a quote only if that opens a quotation within its text."""
    if cell.quoted or not cell.text.startswith('"'):
        return False
    return not _QUOTATION.match(cell.text) or cell.text.count('"') % 2 == 1


@dataclass
class _Habits:
    """What the cells of a TSV file show about the program that wrote it."""

    quotes_cells: bool = False  # some cell has doubled quotes or a separator that only quoting explains
    leaves_quotes_bare: bool = False  # a program that follows CSV's convention never does
    leaves_commas_bare: bool = False  # Excel never does, even in a TSV file
    bare_columns: set[int] = field(default_factory=set)  # the columns with text in a bare cell

    def observe(self, cells: list[Cell]) -> None:
        for column, cell in enumerate(cells):
            if cell.quoted:
                self.quotes_cells |= cell.has_separator or _has_doubled_quotes(cell)
            elif cell.text:
                self.leaves_quotes_bare |= '"' in cell.source
                self.leaves_commas_bare |= "," in cell.source
                self.bare_columns.add(column)


def _has_doubled_quotes(cell: Cell) -> bool:
    """Triple quotes at the ends don't count, since a bare Python docstring has them too."""
    return '""' in cell.source.strip().strip('"')


def _tsv_rows(text: str, header: Header) -> Iterator[Row]:
    """Read a table that may or may not quote its cells. A first pass over it finds out."""
    habits = _Habits()
    has_bare_lines = False
    for row in _scan_rows(text, header):
        if _as_bare_lines(row, header):
            has_bare_lines = True
        else:
            habits.observe(row.cells)
    if has_bare_lines and not habits.quotes_cells:
        habits.leaves_quotes_bare = True

    for row in _scan_rows(text, header):
        bare_lines = _as_bare_lines(row, header)
        if bare_lines and _is_several_rows(row, bare_lines, header, habits):
            yield from bare_lines
        else:
            cells = [_settle(cell, column, row.line, habits) for column, cell in enumerate(row.cells)]
            yield Row(row.line, cells)


def _as_bare_lines(row: Row, header: Header) -> list[Row] | None:
    """If quotes enclose separators in the row, and it also fits the header with its quotes as text, return that."""
    if not any(cell.has_separator for cell in row.cells):
        return None
    source = "\t".join(cell.source for cell in row.cells)
    bare_lines = [
        Row(number, [Cell(part) for part in line.split("\t")])
        for number, line in enumerate(source.split("\n"), row.line)
        if line.strip()
    ]
    return bare_lines if all(header.fits(line.cells) for line in bare_lines) else None


def _is_several_rows(row: Row, bare_lines: list[Row], header: Header, habits: _Habits) -> bool:
    """Choose between a row with a quoted cell of several lines, and the same lines as rows of their own."""
    if not header.fits(row.cells):
        return True
    if habits.quotes_cells and not habits.leaves_quotes_bare:
        return False
    if header.named_columns > 1 and _are_alike(bare_lines) and not any(map(_has_doubled_quotes, row.cells)):
        return True
    raise RowError(row.line, f"the lines up to {bare_lines[-1].line} may be one row or several. {_CURE}")


def _are_alike(rows: list[Row]) -> bool:
    """Whether all rows start with text, and have numbers in the columns where the first row has them."""
    return all(row.cells[0].text and _numeric_columns(rows[0]) <= _numeric_columns(row) for row in rows)


def _numeric_columns(row: Row) -> set[int]:
    return {column for column, cell in enumerate(row.cells) if cell.text.isdigit()}


def _settle(cell: Cell, column: int, line: int, habits: _Habits) -> Cell:
    """Decide whether the quotes around a TSV cell only enclose it, or are part of its text."""
    if not cell.quoted or cell.has_separator or habits.quotes_cells:
        return cell
    if habits.leaves_quotes_bare:
        return cell.as_bare()
    text = cell.text
    needs_quotes = not text or '"' in text or text != text.strip()
    if needs_quotes or ("," in text and not habits.leaves_commas_bare):
        return cell
    if column in habits.bare_columns:
        return cell.as_bare()
    raise RowError(line, f"every cell of column {column + 1} is in quotes, and the header is not. {_CURE}")
