"""Read a table's label columns, as class names or as numbers."""

import re
from dataclasses import replace

import numpy as np

from gacli.config.schema.datasets.records import TableConfig
from gacli.data.labels import SKIP_UNLABELLED, note_unlabelled
from gacli.data.sheet import Sheet
from gacli.data.sheet_header import match_name
from gacli.data.table.columns import Kind
from gacli.data.table.numbers import read_both_ways
from gacli.data.targets import TargetCodec
from gacli.errors import UserError

NO_CLASS = (
    "To predict a number, set task=regression. "
    "If these are classes, list the column in dataset.categorical."
)
# From here on, float64 cannot tell neighbouring whole numbers apart.
_EXACT_BELOW = 2**53


def labelled_rows(
    sheet: Sheet, config: TableConfig, targets: TargetCodec
) -> tuple[Sheet, dict[str, Kind], set[str]]:
    """Return the rows to learn from, how to read each label, and which labels name classes."""
    kinds: dict[str, Kind] = {}
    classes, missing = set(), {}
    for name in config.label:
        readings = read_both_ways(cells := sheet.cells[sheet.column(name)])
        # Classes 1, 1.0 and "1,0" are one class; a column of "1", "2" and "3+" is read as written.
        all_numbers = readings.is_mostly_numbers and (readings.numeric | readings.missing).all()
        is_numeric = bool(all_numbers) and not match_name(name, config.categorical)
        has_classes = targets.has_masks or targets.column_has_classes(name, is_numeric)
        is_number = not targets.has_masks and (is_numeric or not has_classes)
        kinds[name] = "number" if is_number else "category"
        classes |= {name} if has_classes else set()
        missing[name] = readings.missing if is_number else (cells == "").to_numpy(bool)

    if targets.allows_empty:
        unlabelled = np.all([*missing.values()], axis=0) & config.skip_unlabelled
    else:
        unlabelled = np.any([*missing.values()], axis=0)
    if not unlabelled.any():
        return sheet, kinds, classes
    if not config.skip_unlabelled:
        row = int(unlabelled.argmax())
        name = next(name for name in missing if missing[name][row])
        raise UserError(
            f"{sheet.place(row, sheet.column(name))}: the label is missing. Fill it in, "
            f"{SKIP_UNLABELLED}."
        )
    notice = note_unlabelled(sheet.path, unlabelled.sum(), len(unlabelled))
    return replace(sheet.select(~unlabelled), notices=(*sheet.notices, notice)), kinds, classes


def as_class_names(sheet: Sheet, label: str, numbers: np.ndarray) -> np.ndarray:
    if (fractional := numbers % 1 > 0).any():
        first = int(fractional.argmax())
        raise UserError(
            f"{sheet.place(first, label)}: {numbers[first]:g} is not a class. {NO_CLASS}"
        )
    names = np.array(["" if np.isnan(number) else str(int(number)) for number in numbers], object)
    for row in np.flatnonzero(np.abs(numbers) >= _EXACT_BELOW).tolist():
        if not re.fullmatch(r"[+-]?[0-9]+", cell := sheet.cells[label][row]):
            raise UserError(
                f"{sheet.place(row, label)}: '{cell[:80]}' may have lost digits, as long numbers "
                "do in a spreadsheet. Save the column as text, or list it in dataset.categorical."
            )
        names[row] = str(int(cell))
    return names


def note_merged_codes(sheet: Sheet, label: str) -> list[str]:
    """In a code such as 007, the zeros may matter."""
    first_spelling: dict[str, str] = {}
    for cell in sheet.cells[label].unique():
        if (
            cell.isdecimal()
            and (other := first_spelling.setdefault(cell.lstrip("0"), cell)) != cell
        ):
            return [
                f"The labels '{other}' and '{cell}' count as one class. To keep them apart, list "
                f"'{label}' in dataset.categorical."
            ]
    return []
