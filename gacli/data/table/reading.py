"""Read the files of one split of a table into its inputs, labels and weights."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from gacli.config.schema.datasets.records import TableConfig
from gacli.data.holdout import Part, whole
from gacli.data.images.checks import check_images, list_problems
from gacli.data.labels import Labels, listed, note_unlabelled
from gacli.data.masks.files import survey_pairs
from gacli.data.masks.scan import ScannedMasks
from gacli.data.splits import digest, digest_texts
from gacli.data.table.columns import Kind, kind_of
from gacli.data.table.image_paths import find_images, looks_like_images
from gacli.data.table.numbers import read_both_ways, refuse_cells
from gacli.data.table.sheet import Sheet
from gacli.data.table.values import Notation, Wanted, read_values
from gacli.data.targets import LabelCodec, Request
from gacli.errors import UserError
from gacli.records import match_name

NO_CLASS = (
    "To predict a number, set task=regression. "
    "If these are classes, list the column in dataset.categorical."
)
# From here on, float64 cannot tell neighbouring whole numbers apart.
_EXACT_BELOW = 2**53
# Fewer rows could be distinct whole numbers by chance.
_LEAST_COUNTED_ROWS = 20


@dataclass(frozen=True)
class Roles:
    """The columns that are inputs, and how to read them."""

    vector: Mapping[str, Wanted]
    texts: Sequence[str]
    images: Sequence[str]
    notation: Notation

    @classmethod
    def choose(cls, sheet: Sheet, config: TableConfig) -> Self:
        """Follow the config, and let the training file's cells decide the rest."""

        def found(*names: str | None) -> list[str]:
            return list(dict.fromkeys(sheet.column(name) for name in names if name is not None))

        kinds: dict[str, Wanted] = dict.fromkeys(found(*config.numbers), "number")
        kinds |= dict.fromkeys(found(*config.dates or ()), "date")
        kinds |= dict.fromkeys(found(*config.categorical), "category")
        texts = found(*config.texts)
        taken = {*found(*config.label, config.weight), *texts}
        for name in config.ignore:  # Only some shards may have it.
            taken.add(match_name(name, sheet.source.names) or sheet.column(name))
        taken.update(sheet.nested if config.legacy_reading else ())
        free = found(*(name for name in sheet.source.names if name not in taken))
        images = found(*config.images or ())
        if config.images is None:
            images = [n for n in free if n not in kinds and looks_like_images(sheet.cells[n])]
        # An id or a group is an input only if another key says so.
        left_out = {*images, *found(config.id, config.group)}.difference(kinds)
        unknown: Wanted = "any" if config.dates is None else "not_date"
        vector = {name: kinds.get(name, unknown) for name in free if name not in left_out}
        if not (vector or texts or images):
            labels = "', '".join(config.label)
            raise UserError(f"'{sheet.path}' has no column to learn from beside '{labels}'.")
        # Labels and weights go by the config's spelling, and inputs by the file's.
        as_written = [*found(*config.numbers), *config.label, config.weight or ""]
        percents = {name: "any" for name in as_written if match_name(name, config.numbers)}
        notation = Notation(decimal=config.decimal, date_order=config.date_order, percents=percents)
        return cls(vector, texts, images, notation)


@dataclass(frozen=True)
class Table:
    sheet: Sheet
    roles: Roles
    """With every kind decided, for the run's other files."""
    inputs: dict[str, np.ndarray]
    """Numbers, dates, categories, texts and the paths of images."""
    labels: dict[str, Labels]
    weights: np.ndarray | None
    image_checks: dict[str, np.ndarray]
    """What `check_images` found of each row's image in each column."""
    masks: ScannedMasks | None
    notices: list[str]
    content: list[np.ndarray]
    """The inputs and labels, with each file by its content, so that it may move."""

    def name_of(self, index: int, id: str | None) -> str:
        """Name a row by its id if it has one, else by its image, else by its number."""
        if column := self.sheet.find(id):
            return str(self.sheet.cells[column][index])
        images = self.roles.images
        return str(self.inputs[images[0]][index]) if images else f"row {self.sheet.name_of(index)}"

    def examples(self) -> Iterator[str]:
        """Yield each row in a form that can be compared with another file's."""
        return map(str, zip(*(column.tolist() for column in self.content), strict=True))


def read_table(
    sheet: Sheet, roles: Roles, config: TableConfig, request: Request, targets: LabelCodec | None
) -> Part[Table]:
    """Without `targets`, the label column names masks."""
    notices = list(sheet.source.notices)
    sheet, label_kinds, classes = _labelled_rows(sheet, roles.notation, config, targets, notices)
    file_columns = [*roles.images, *(() if targets else config.label)]
    sheet, paths, checked = _read_files(sheet, file_columns, config, request, notices)

    weight = sheet.find(config.weight) and config.weight
    if config.weight and not weight:
        notices.append(f"'{sheet.path}' has no column '{config.weight}', so its rows count alike.")
    kinds: dict[str, Wanted] = {**roles.vector, **dict.fromkeys(roles.texts, "category")}
    kinds |= label_kinds
    kinds |= {weight: "number"} if weight else {}
    values, notation = read_values(sheet, kinds, roles.notation, not config.legacy_reading)
    if config.legacy_reading:
        notation = Notation(decimal=notation.decimal, date_order=notation.date_order)
    else:
        text_labels = [name for name in classes if label_kinds[name] == "category"]
        notation = replace(notation, text_labels=text_labels)
        roles = _without_row_numbers(sheet, roles, values, notices)
    for name in (name for name in classes if label_kinds[name] == "number"):
        values[name] = _as_class_names(sheet, sheet.column(name), values[name])
        if not (config.legacy_reading or match_name(name, config.numbers)):
            _refuse_merged_codes(sheet, sheet.column(name))
    content = {name: column for name, column in values.items() if name not in paths}
    content |= {name: found["content"] for name, found in checked.items()}
    fingerprint = digest(*(digest_texts(v) if v.dtype == object else v for v in content.values()))
    values |= paths

    masks = None
    if not targets:
        image, mask = roles.images[0], config.label[0]
        files = (paths[image].tolist(), paths[mask].tolist())
        masks = survey_pairs(*files, checked[image], checked[mask], request.announce, config.strict)
    vector = {name: kind_of(values[name]) for name in roles.vector}
    table = Table(
        sheet=sheet,
        roles=replace(roles, vector=vector, notation=notation),
        inputs={name: values[name] for name in (*vector, *roles.texts, *roles.images)},
        labels={name: _as_labels(sheet, name, values[name], config) for name in config.label},
        weights=_as_weights(sheet, sheet.column(weight), values[weight]) if weight else None,
        image_checks={name: checked[name] for name in roles.images},
        masks=masks,
        notices=notices,
        content=[column for name, column in content.items() if name != weight],
    )
    return whole(table, len(sheet.rows), fingerprint)


def _without_row_numbers(
    sheet: Sheet, roles: Roles, values: dict[str, Any], notices: list[str]
) -> Roles:
    """Drop the unlisted columns that count the rows, from the roles and from `values`.

    A model learns such a column by heart, and where the file is sorted it gives the label away.
    """
    counters = [
        name
        for name, kind in roles.vector.items()
        if kind in ("any", "not_date") and kind_of(values[name]) == "number"
        if _counts_rows(values[name])
    ]
    if not counters:
        return roles
    vector = {name: kind for name, kind in roles.vector.items() if name not in counters}
    remedy = "To learn from such a column, list it in dataset.numbers."
    if not (vector or roles.texts or roles.images):
        raise UserError(
            f"'{sheet.path}' has no input but {listed(counters)}, which only counts its rows. "
            f"{remedy}"
        )
    notices.append(f"Left out, as it only counts the rows: {listed(counters)}. {remedy}")
    for name in counters:
        del values[name]
    return replace(roles, vector=vector)


def _counts_rows(values: np.ndarray) -> bool:
    """Whether the values are distinct whole numbers with few gaps, in any order."""
    return (
        len(values) >= _LEAST_COUNTED_ROWS
        and bool((np.floor(values) == values).all())
        and len(np.unique(values)) == len(values) > np.ptp(values) / 2
    )


def _labelled_rows(
    sheet: Sheet,
    notation: Notation,
    config: TableConfig,
    targets: LabelCodec | None,
    notices: list[str],
) -> tuple[Sheet, dict[str, Kind], list[str]]:
    """Return the rows to learn from, how to read each label, and which labels name classes."""
    kinds: dict[str, Kind] = {}
    classes, missing = [], []
    for name in config.label:
        readings = read_both_ways(cells := sheet.cells[sheet.column(name)])
        # Classes 1, 1.0 and "1,0" are one class; a column of "1", "2" and "3+" is read as written.
        all_numbers = readings.is_mostly_numbers and (readings.numeric | readings.missing).all()
        is_text = match_name(name, [*config.categorical, *notation.text_labels])
        is_numeric = bool(targets and all_numbers and not is_text)
        has_classes = not targets or targets.column_has_classes(name, is_numeric)
        is_number = is_numeric or not has_classes
        kinds[name] = "number" if is_number else "category"
        classes += [name] if has_classes else []
        missing.append(readings.missing if is_number else (cells == "").to_numpy(bool))
    if config.skip_unlabelled and (unlabelled := np.all(missing, axis=0)).any():
        notices.append(note_unlabelled(sheet.path, unlabelled.sum(), len(unlabelled)))
        sheet = sheet.select(~unlabelled)
    return sheet, kinds, classes


def _as_class_names(sheet: Sheet, label: str, numbers: np.ndarray) -> np.ndarray:
    if (fractional := np.floor(numbers) < numbers).any():
        first = int(fractional.argmax())
        raise UserError(
            f"{sheet.place(first, label)}: {numbers[first]:g} is not a class. {NO_CLASS}"
        )
    distinct, codes = np.unique(numbers, return_inverse=True)
    names = np.array(["" if np.isnan(one) else str(int(one)) for one in distinct], object)[codes]
    for row in np.flatnonzero(np.abs(numbers) >= _EXACT_BELOW).tolist():
        if not re.fullmatch(r"[+-]?[0-9]+", cell := sheet.cells[label][row]):
            raise UserError(
                f"{sheet.place(row, label)}: '{cell[:80]}' may have lost digits, as long numbers "
                "do in a spreadsheet. Save the column as text, or list it in dataset.categorical."
            )
        names[row] = str(int(cell))
    return names


def _refuse_merged_codes(sheet: Sheet, label: str) -> None:
    """In a code such as 007, the zeros may matter."""
    first_spelling: dict[str, str] = {}
    for cell in filter(str.isdecimal, sheet.cells[label].unique()):
        if (other := first_spelling.setdefault(cell.lstrip("0"), cell)) != cell:
            raise UserError(
                f"'{sheet.path}': the labels '{other}' and '{cell}' could be one class or two. "
                f"List '{label}' in dataset.numbers for one, or in dataset.categorical for two."
            )


def _read_files(
    sheet: Sheet, columns: Sequence[str], config: TableConfig, request: Request, notices: list[str]
) -> tuple[Sheet, dict[str, np.ndarray], dict[str, np.ndarray]]:
    """Check every image, so that a bad one is named now. Returns the rows that stay."""
    paths, checked, kept = {}, {}, np.ones(len(sheet.rows), bool)
    # A second file's images may lie beside it, and not with those that train.
    roots = [*filter(None, [config.image_dir]), sheet.source.shards.folder]
    roots = roots[:1] if sheet.path == config.path else roots
    for name in columns:
        paths[name] = find_images(sheet, name, roots, notices.append)
        checked[name], problems = check_images(
            sheet.path, paths[name].tolist(), request.announce, column=name, config=config
        )
        if not problems:
            continue
        by_row = {i: f"row {sheet.name_of(i)}, {problem}" for i, problem in problems.items()}
        report = list_problems(by_row, len(kept), f"images in '{sheet.path}', column '{name}'")
        kept[list(problems)] = False
        if not (config.skip_corrupt and kept.any()):
            remedy = "" if config.skip_corrupt else ", or set dataset.skip_corrupt=true"
            raise UserError(f"Cannot decode {report}\nMend them or remove their rows{remedy}.")
        notices.append(f"Skipping {report}")
    paths, checked = ({name: one[kept] for name, one in of.items()} for of in (paths, checked))
    return sheet if kept.all() else sheet.select(kept), paths, checked


def _as_labels(sheet: Sheet, name: str, values: np.ndarray, config: TableConfig) -> Labels:
    column = sheet.column(name)
    return Labels(
        values,
        f"'{sheet.path}', column '{column}'",
        lambda index: sheet.place(index, column),
        if_too_many=None if match_name(name, config.categorical) else NO_CLASS,
    )


def _as_weights(sheet: Sheet, column: str, values: np.ndarray) -> np.ndarray:
    remedy = "Give each row a number of 0 or more, or remove dataset.weight."
    refuse_cells(sheet, column, ~(values >= 0), f"is not a weight. {remedy}")
    if not values.any():
        raise UserError(
            f"'{sheet.path}', column '{column}': every weight is 0, so no row would count. Give "
            "some a weight above 0, or remove dataset.weight."
        )
    return values.astype(np.float32)
