"""Reading a CSV or TSV file: finding its header, and giving each row's cells their column's name."""

import re
from collections.abc import Collection, Iterator
from itertools import islice
from pathlib import Path

from .cells import Header, RowError, RowSplitter, scan_row
from .fields import check_once, fold, listed
from .text import numbered_matches

MAX_COLUMNS = 20_000
DELIMITERS = ",;\t|"
_HEADER_SEARCH_ROWS = 10
_FILLED_LINE = re.compile(r"^[ \t,;]*[^ \t,;\n].*", re.MULTILINE)


def read_table(
    text: str, path: Path, prompt_fields: Collection[str], used: Collection[str], split_rows: RowSplitter
) -> Iterator[tuple[int, dict[str, str]]]:
    """Yield each row's line and its cells by name. The header is the first row with one of `prompt_fields`."""
    header = _find_header(text, path, prompt_fields)
    titles = [cell.text.strip() for cell in header.cells]
    folded_titles = [fold(title) for title in titles]
    try:
        check_once(folded_titles, used)
    except ValueError as error:
        raise ValueError(f"{path}, line {header.line}: {error}. Rename or remove one column.") from error

    names = _column_names(titles)
    try:
        for row in split_rows(text, header):
            texts = [cell.text for cell in row.cells]
            repeats_header = [fold(cell) for cell in texts] == folded_titles  # as in files that were joined
            if repeats_header or not any(texts):
                continue
            if not header.fits(row.cells):
                raise RowError(
                    row.line,
                    f"{len(texts)} cells under {len(names)} columns; quote a cell that holds {header.delimiter!r}. "
                    "Mend or remove the row.",
                )
            columns = zip(names, titles, texts, strict=False)
            yield row.line, {name: cell for name, title, cell in columns if title or cell}
    except RowError as error:
        raise ValueError(f"{path}, {error}") from error


def _find_header(text: str, path: Path, prompt_fields: Collection[str]) -> Header:
    widest: list[str] = []
    for line, match in islice(numbered_matches(_FILLED_LINE, text), _HEADER_SEARCH_ROWS):
        if max(map(match[0].count, DELIMITERS)) >= MAX_COLUMNS:
            raise ValueError(f"{path}, line {line}: more than the limit of {MAX_COLUMNS:,} columns. Remove some.")
        for delimiter in _likely_delimiters(match[0], path):
            cells, _ = scan_row(match[0], 0, delimiter)
            titles = [cell.text.strip() for cell in cells]
            if any(fold(title) in prompt_fields for title in titles):
                named_columns = max(number for number, title in enumerate(titles, 1) if title)
                return Header(line, cells, delimiter, match.end() + 1, named_columns)
            widest = max(widest, [title for title in titles if title], key=len)
    raise ValueError(
        f"{path}: no column is named {' or '.join(map(repr, prompt_fields))}. The columns are {listed(widest)}. "
        'Rename one, or name them in generate\'s --prompt-template, as in "Summarise: {text}". '
        "If the file has no header row, add one."
    )


def _likely_delimiters(line: str, path: Path) -> list[str]:
    """The line's commonest delimiter comes first. A header of one column has none, so the file's ending decides."""
    usual = "\t" if ".tsv" in path.name.lower() else ","
    return sorted(DELIMITERS, key=lambda delimiter: (line.count(delimiter), delimiter == usual), reverse=True)


def _column_names(titles: list[str]) -> list[str]:
    """A column with no title, or with an earlier column's, is named by its number."""
    names: dict[str, None] = {}  # an ordered set
    for number, title in enumerate(titles, 1):
        name = title if title and title not in names else f"column_{number}"
        while name in names:
            name += "_"
        names[name] = None
    return list(names)
