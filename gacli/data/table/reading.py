"""Read one file of a table into its inputs, labels and weights."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from gacli.config.schema.datasets.records import TableConfig
from gacli.data.base import Request
from gacli.data.holdout import Part, whole
from gacli.data.images.checks import check_images, list_problems
from gacli.data.labels import Labels
from gacli.data.masks.files import survey_pairs
from gacli.data.masks.scan import ScannedMasks
from gacli.data.sheet import Sheet
from gacli.data.sheet_header import match_name
from gacli.data.splits import digest
from gacli.data.table import label_column
from gacli.data.table.columns import kind_of
from gacli.data.table.image_paths import find_images, looks_like_images
from gacli.data.table.values import Wanted, read_values
from gacli.errors import UserError


@dataclass(frozen=True)
class Roles:
    """The columns that are inputs, and how to read them."""

    vector: Mapping[str, Wanted]
    texts: Sequence[str]
    images: Sequence[str]
    date_order: str | None

    @classmethod
    def choose(cls, sheet: Sheet, config: TableConfig) -> Self:
        """Follow the config, and let the training file's cells decide the rest."""

        def found(*names: str | None) -> list[str]:
            return list(dict.fromkeys(sheet.column(name) for name in names if name is not None))

        texts, dates = found(*config.texts), found(*config.dates or ())
        categorical = found(*config.categorical)
        taken = {*found(*config.label, *config.ignore, config.weight), *texts}
        free = [name for name in sheet.cells.columns if name not in taken]
        images = found(*config.images or ())
        if config.images is None:
            unlisted = (name for name in free if name not in (*categorical, *dates))
            images = [name for name in unlisted if looks_like_images(sheet.cells[name])]
        # An id or a group is an input only if another key says so.
        left_out = {*images, *found(config.id, config.group)} - {*categorical, *dates}
        unknown: Wanted = "any" if config.dates is None else "not_date"
        vector: dict[str, Wanted] = {
            name: "category" if name in categorical else "date" if name in dates else unknown
            for name in free
            if name not in left_out
        }
        if not (vector or texts or images):
            labels = "', '".join(config.label)
            raise UserError(f"'{sheet.path}' has no column to learn from beside '{labels}'.")
        return cls(vector, texts, images, config.date_order)


@dataclass(frozen=True)
class Table:
    sheet: Sheet
    roles: Roles
    """With every kind decided, for the run's other files."""
    inputs: dict[str, np.ndarray]
    """Numbers, dates, categories, texts and the paths of images."""
    labels: dict[str, Labels]
    weights: np.ndarray | None
    image_shapes: np.ndarray
    """The height, width and channels of each row's image in each column."""
    masks: ScannedMasks | None
    notices: list[str]

    def cells(self, name: str | None) -> np.ndarray | None:
        """A column that the file need not have."""
        column = match_name(name, list(self.sheet.cells.columns)) if name else None
        return np.asarray(self.sheet.cells[column], object) if column else None

    def name_of(self, index: int, id: str | None) -> str:
        """A row's id if it has one, else its image, else its number."""
        if id and (column := match_name(id, list(self.sheet.cells.columns))):
            return str(self.sheet.cells[column][index])
        images = self.roles.images
        return str(self.inputs[images[0]][index]) if images else f"row {self.sheet.rows[index]}"


def read_table(sheet: Sheet, roles: Roles, config: TableConfig, request: Request) -> Part[Table]:
    targets = request.targets
    sheet, label_kinds, classes = label_column.labelled_rows(sheet, config, targets)
    notices = list(sheet.notices)
    file_columns = [*roles.images, *(config.label if targets.has_masks else ())]
    sheet, paths, checked = _read_files(sheet, file_columns, config, request, notices)

    weight = match_name(config.weight, list(sheet.cells.columns)) if config.weight else None
    if config.weight and not weight:
        notices.append(f"'{sheet.path}' has no column '{config.weight}', so its rows count alike.")
    kinds: dict[str, Wanted] = {**roles.vector, **dict.fromkeys(roles.texts, "category")}
    kinds |= label_kinds
    kinds |= {weight: "number"} if weight else {}
    values, date_order = read_values(sheet, kinds, config.decimal, roles.date_order)
    for name in (name for name in classes if label_kinds[name] == "number"):
        values[name] = label_column.as_class_names(sheet, sheet.column(name), values[name])
        for warning in label_column.note_merged_codes(sheet, sheet.column(name)):
            request.warn(warning)
    # Files count by their content, so that they may move.
    content = [
        *(digest(*v) if v.dtype == object else v for n, v in values.items() if n not in paths),
        *(found["content"] for found in checked.values()),
    ]
    values |= paths

    masks = None
    if targets.has_masks:
        image, mask = roles.images[0], config.label[0]
        files = (paths[image].tolist(), paths[mask].tolist())
        masks = survey_pairs(*files, checked[image], checked[mask], request.announce)
    vector = {name: kind_of(values[name]) for name in roles.vector}
    table = Table(
        sheet=sheet,
        roles=replace(roles, vector=vector, date_order=date_order),
        inputs={name: values[name] for name in (*vector, *roles.texts, *roles.images)},
        labels={name: _as_labels(sheet, name, values[name]) for name in config.label},
        weights=_as_weights(sheet, weight, values[weight]) if weight else None,
        image_shapes=np.array([checked[name]["shape"] for name in roles.images]),
        masks=masks,
        notices=notices,
    )
    return whole(table, len(sheet.rows), digest(*content))


def _read_files(
    sheet: Sheet, columns: Sequence[str], config: TableConfig, request: Request, notices: list[str]
) -> tuple[Sheet, dict[str, np.ndarray], dict[str, np.ndarray]]:
    """Check every image, so that a bad one is named now. Returns the rows that stay."""
    paths, checked, kept = {}, {}, np.ones(len(sheet.rows), bool)
    # A second file's images may lie beside it, and not with those that train.
    roots = [*filter(None, [config.image_dir]), sheet.path.parent]
    roots = roots[:1] if sheet.path == config.path else roots
    for name in columns:
        paths[name] = find_images(sheet, name, roots, notices.append)
        checked[name], problems = check_images(
            sheet.path, paths[name].tolist(), request.announce, column=name
        )
        if not problems:
            continue
        by_row = {i: f"row {sheet.rows[i]}, {problem}" for i, problem in problems.items()}
        report = list_problems(by_row, len(kept), f"images in '{sheet.path}', column '{name}'")
        kept[list(problems)] = False
        if not (config.skip_corrupt and kept.any()):
            remedy = "" if config.skip_corrupt else ", or set dataset.skip_corrupt=true"
            raise UserError(f"Cannot decode {report}\nMend them or remove their rows{remedy}.")
        notices.append(f"Skipping {report}")
    paths, checked = ({name: one[kept] for name, one in of.items()} for of in (paths, checked))
    return sheet if kept.all() else sheet.select(kept), paths, checked


def _as_labels(sheet: Sheet, name: str, values: np.ndarray) -> Labels:
    column = sheet.column(name)
    return Labels(values, f"'{sheet.path}', column '{column}'", lambda i: sheet.place(i, column))


def _as_weights(sheet: Sheet, column: str, values: np.ndarray) -> np.ndarray:
    if (bad := ~(values >= 0)).any():
        row = int(bad.argmax())
        raise UserError(
            f"{sheet.place(row, column)}: '{sheet.cells[column][row][:80]}' is not a weight. Give "
            "each row a number of 0 or more, or remove dataset.weight."
        )
    return values.astype(np.float32)
