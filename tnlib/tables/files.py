"""Reads CSV files as spreadsheets save them, and writes ones that they open safely."""

import csv
import io
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import pandas as pd
from bs4 import UnicodeDammit

from tnlib.checkpoint.files import PathLike, write_atomically
from tnlib.sizes import readable_bytes
from tnlib.tables.cells import Cells, Decimal, is_number, number

MOST_BYTES = 10**9
_SEPARATORS = ",;\t|"
_ENCODINGS = ["utf-8", "windows-1252"]  # Unless a byte-order mark names one.
_MOST_TITLE_ROWS = 100


class Sheet(NamedTuple):
    """The cells of a file as text, under the columns' names, and how the file was written."""

    cells: pd.DataFrame
    separator: str
    encoding: str
    may_have_commas: bool = False  # Whether files like it are known to have decimal commas.

    def has_decimal_commas(self, names: Sequence[str]) -> bool:
        """Return whether some number in these columns can only be read so."""
        columns = [Cells(self.cells[name]) for name in names]
        texts = (text for it in columns if it.are_numbers(",") for text in it.texts[:2000])
        return any(number(it, ".") is None and number(it, ",") is not None for it in texts)

    def typed(
        self, names: Sequence[str], as_text: Collection[str], decimal: Decimal | None
    ) -> pd.DataFrame:
        """Return some columns, with those that spell numbers as floats, unless wanted ``as_text``."""
        columns = {name: Cells(self.cells[name]) for name in names if name not in as_text}
        numeric = {name: it for name, it in columns.items() if it.are_numbers(".", ",")}
        decimal = decimal or self._decimal(numeric.values())
        return pd.DataFrame(
            {it: numeric[it].numbers(decimal) if it in numeric else self.cells[it] for it in names},
            self.cells.index,
        )

    def _decimal(self, columns: Collection[Cells]) -> Decimal:
        """Return the decimal mark that the numbers show. One like 1,234 shows none."""
        shown: dict[Decimal, str] = {}
        doubtful = None
        for name, text in ((it.name, text) for it in columns for text in it.texts[:2000]):
            with_point, with_comma = number(text, "."), number(text, ",")
            place = f"{text!r} in column {name!r}"
            if (with_point is None) != (with_comma is None):
                shown.setdefault("," if with_point is None else ".", place)
            elif with_point != with_comma and (
                "," in text or self.separator == ";" or self.may_have_commas
            ):
                doubtful = place
        if len(shown) > 1:
            raise ValueError(f"{shown['.']} has a decimal point, but {shown[',']} a decimal comma")
        if doubtful and not shown:
            raise ValueError(
                f"the mark in {doubtful} may part thousands or decimals; pass --decimal . or --decimal ,"
            )
        return next(iter(shown), ".")


def read_csv(
    path: PathLike, wanted: Sequence[str], has_header: bool = True, encoding: str | None = None
) -> Sheet:
    """Read a file whose header has the ``wanted`` names. Without a header, columns are 1, 2 and so on.

    Rows above the header, empty rows and empty columns without a name are left out.
    """
    file = Path(path).expanduser()
    if (size := file.stat().st_size) > MOST_BYTES:
        raise ValueError(
            f"{path} has {readable_bytes(size)}, and the limit is {readable_bytes(MOST_BYTES)}"
        )
    if not size:
        raise ValueError(f"{path} is empty")
    decoded = UnicodeDammit(
        file.read_bytes(), [encoding] if encoding else [], user_encodings=_ENCODINGS
    )
    if (text := decoded.unicode_markup or "").count(
        "\0"
    ) or decoded.contains_replacement_characters:
        raise ValueError(f"{path} is no text in UTF-8; save it as CSV UTF-8, or pass --encoding")
    try:
        return Sheet(*_cells(text, wanted, has_header), decoded.original_encoding or "utf-8")
    except csv.Error as error:
        raise ValueError(
            f"cannot read {path}: {error}; a quotation mark may be left open"
        ) from error
    except ValueError as error:
        raise ValueError(f"cannot read {path}: {error}") from error


def _rows(text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    """Yield the rows that are not empty, each with the number of its last line."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
    for row in reader:
        if any(cells := [cell.strip() for cell in row]):
            yield reader.line_num, cells


def _plain(name: str) -> str:
    return " ".join(name.casefold().split())


def _find_header(text: str, wanted: Sequence[str], has_header: bool) -> tuple[str, int, list[str]]:
    """Return the separator, the header's line, and its names, spelled as the ``wanted`` ones are."""
    keys, found = {_plain(name): name for name in wanted}, []
    for separator in _SEPARATORS:
        rows = list(islice(_rows(text[: 2**22], separator), _MOST_TITLE_ROWS))
        usual = Counter(len(row) for _, row in rows).most_common(1)
        most_filled = max((sum(map(bool, row)) for _, row in rows), default=0)
        for line, row in rows if has_header else rows[:1]:
            names = row if has_header else [str(place + 1) for place in range(len(row))]
            names = [it if it in wanted else keys.get(_plain(it), it) for it in names]
            # A title may name the target too, but it fills few cells. So may a label, beside numbers.
            score = (
                len(set(names) & set(wanted)),
                usual[0][1] * (usual[0][0] > 1),
                2 * sum(map(bool, row)) > most_filled,
                sum(bool(it) and not is_number(it) for it in row[1:])
                if has_header
                else sum(map(is_number, row)) / len(row),
            )
            found.append((score, separator, line * has_header, names))
    if not found:
        raise ValueError("it is empty")
    _, separator, line, names = max(found, key=lambda it: it[0])
    if lacking := [name for name in wanted if name not in names]:
        hint = "; if it has no header, pass --no-header, and call the columns 1, 2 and so on"
        raise ValueError(
            f"it has no column {', '.join(map(repr, lacking)):.200}; its columns are {names!s:.300}"
            + hint * (has_header and len(lacking) == len(wanted))
        )
    return separator, line, names


def _cells(text: str, wanted: Sequence[str], has_header: bool) -> tuple[pd.DataFrame, str]:
    separator, start, names = _find_header(text, wanted, has_header)
    header, rows = list(map(_plain, names)), {}
    for line, row in _rows(text, separator):
        is_comment = row[0].startswith("#") and not any(row[1:]) and len(row) < len(names)
        if (
            line <= start
            or is_comment
            or (row[0].lower() == names[0].lower() and list(map(_plain, row)) == header)
        ):
            continue
        if any(cell.count(separator) >= len(names) - 1 and "\n" in cell for cell in row):
            raise csv.Error(f"a cell that ends in line {line} holds whole rows")
        if any(row[len(names) :]) or any(names[len(row) :]):
            raise ValueError(
                f"line {line} has {len(row)} cells, but the table has {len(names)} columns"
            )
        rows[line] = row[: len(names)] + [""] * (len(names) - len(row))
    if not rows:
        raise ValueError("it has no rows below its header")
    cells = pd.DataFrame(list(rows.values()), list(rows), names, dtype=object)
    cells = cells.loc[:, [bool(name) or any(it) for name, it in cells.items()]]
    if repeated := [name for name, count in Counter(filter(None, names)).items() if count > 1]:
        raise ValueError(f"two columns are named {repeated[0]!r}; rename one")
    return cells, separator


def _as_text(cell: object) -> object:
    """Mark text that a spreadsheet would run as a formula."""
    is_formula = isinstance(cell, str) and re.match(r"\s*[-+=@]|[\t\r]", cell)
    is_number = is_formula and re.fullmatch(r"[-+]?[\d.,]*(e[-+]?\d+)?%?", str(cell), re.IGNORECASE)
    return f"'{cell}" if is_formula and not is_number else cell


def write_csv(path: PathLike, table: pd.DataFrame) -> None:
    """Replace a file with a table, in UTF-8 with commas and decimal points."""
    text = table.map(_as_text).rename(columns=_as_text).to_csv(index=False)
    write_atomically(
        path, text.encode("utf-8" if text.isascii() else "utf-8-sig")
    )  # Excel needs the mark.
