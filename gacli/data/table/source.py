"""`dataset=table`, and `dataset=csv`, which is a table of numbers and categories alone."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import tensorflow as tf

from gacli.config.schema.datasets.records import CsvConfig, TableConfig
from gacli.data.arrays import ZERO_WEIGHTS
from gacli.data.base import Data, DataInfo, Examples, Padding, Request, Split
from gacli.data.holdout import Part, hold_out
from gacli.data.images.codec import ImageCodec, typical_shape
from gacli.data.images.decoding import THREADS
from gacli.data.labels import look_unique, note_near_twins
from gacli.data.masks.files import read_masks
from gacli.data.record_files import is_parquet
from gacli.data.sheet import Sheet
from gacli.data.sheet_header import SheetFormat, match_name
from gacli.data.splits import from_reader
from gacli.data.table import review
from gacli.data.table.codec import TableCodec
from gacli.data.table.columns import learn_scaling
from gacli.data.table.files import read_table_file
from gacli.data.table.label_column import NO_CLASS
from gacli.data.table.reading import Roles, Table, read_table
from gacli.data.text.codec import TextCodec
from gacli.data.text.files import TABLE_KEYS
from gacli.errors import UserError

# The keys that do nothing without a column of some kind, by the key that lists such columns.
_KEYS_OF = {
    "images": ("image_size", "channels", "image_dir", "skip_corrupt"),
    "texts": ("sequence_length",),
    "dates": ("date_order",),
}


def open_csv(config: CsvConfig, request: Request) -> Data:
    keys: dict[str, Any] = dict(config) | {"label": (config.label,), "images": (), "dates": ()}
    return open_table(TableConfig.model_construct(**keys), request)


def open_table(config: TableConfig, request: Request) -> Data:
    targets, saved = request.targets, request.saved
    if not targets.has_labels:
        raise UserError(f"A table has labels, and task={targets.task} none. Use dataset=text.")
    if saved and saved.kind != "table":
        raise UserError(f"The run was trained on {saved.kind}, not on a table.")
    train, validation, test = _read_files(config, request)
    table, others = train.store, [part.store for part in (validation, test) if part]
    groups = (lambda: _groups(table.sheet, str(config.group))) if config.group else None
    parts = hold_out(
        train, validation, config, request, lambda: _strata(table), test=test, groups=groups
    )
    if saved:
        _require_like_saved(TableCodec(saved), config)
    info = saved or _fit(train, others, parts.train.indices, config, request)
    codec = TableCodec(info, request.tokenizer)

    def as_split(part: Part[Table]) -> Split:
        inputs, weights = codec.prepare(part.store.inputs), part.store.weights
        labels = part.store.labels
        y = None if targets.has_masks else targets.encode_columns(labels, info)

        def read_targets(rows: np.ndarray) -> Any:
            if y is None:
                return read_masks(labels[config.label[0]].values[rows].tolist(), info)
            return tf.nest.map_structure(lambda values: values[rows], y)

        def read(rows: np.ndarray) -> Examples:
            x = codec.encode_rows(inputs, rows)
            return x, read_targets(rows), None if weights is None else weights[rows]

        threads = THREADS if codec.images else 1
        split = from_reader(read, part.indices, part.fingerprint, config.cache, threads)
        if codec.texts and not info.inputs:  # A model of one text may skip its padding.
            lengths = codec.count_tokens(inputs[codec.texts[0]][part.indices])[:, None]
            padding = Padding(length=codec.text.length, lengths=lengths.clip(max=codec.text.length))
            split = replace(split, padding=padding)
        return split if y is None else replace(split, targets=lambda: read_targets(part.indices))

    notices = [notice for one in (table, *others) for notice in one.notices]
    if not saved:
        notices += review.describe_columns(table, codec, config)
        notices += note_near_twins(info.class_names or ())
    return Data(
        **parts.splits(as_split, lambda store, index: store.name_of(index, config.id)),
        info=info,
        notices=(*notices, *parts.notices),
    )


def _read_files(
    config: TableConfig, request: Request
) -> tuple[Part[Table], Part[Table] | None, Part[Table] | None]:
    format = SheetFormat.from_keys(dict(config))
    paths = [path for path in (config.path, config.validation_path, config.test_path) if path]
    if not request.saved and format != SheetFormat() and all(map(is_parquet, paths)):
        raise UserError(f"'{config.path}' is Parquet, so remove dataset.encoding, {TABLE_KEYS}.")

    def read(path: Path, roles: Roles | None) -> Part[Table]:
        named = [*roles.texts, *roles.images] if roles else [*config.texts, *(config.images or ())]
        sheet = read_table_file(path, [*config.label, *named], format)
        roles = roles or Roles.choose(sheet, config)
        is_one_image = len(roles.images) == len(config.label) == 1
        if request.targets.has_masks and (roles.vector or roles.texts or not is_one_image):
            raise UserError(
                f"task={request.targets.task} needs one column of images in dataset.images, and "
                "one of masks in dataset.label. List any others in dataset.ignore."
            )
        return read_table(sheet, roles, config, request)

    roles = None
    if request.saved:
        codec, order = TableCodec(request.saved), request.saved.preprocessing.get("date_order")
        roles = Roles(codec.kinds, codec.texts, codec.images, config.date_order or order)
    train = read(config.path, roles)
    validation, test = (
        read(path, train.store.roles) if path else None
        for path in (config.validation_path, config.test_path)
    )
    return train, validation, test


def _strata(table: Table) -> np.ndarray:
    columns = [labels.values for labels in table.labels.values()]
    return next((values for values in columns if values.dtype == object), columns[0])


def _groups(sheet: Sheet, name: str) -> np.ndarray:
    cells = sheet.cells[column := sheet.column(name)]
    if (empty := (cells == "").to_numpy(bool)).any():
        raise UserError(
            f"{sheet.place(int(empty.argmax()), column)}: the group is missing. Fill it in; a row "
            "that stands alone needs a name of its own."
        )
    # Joining two groups by mistake does no harm, but dividing one does.
    return pd.factorize(cells.str.normalize("NFKC").str.casefold())[0]


def _fit(
    train: Part[Table], others: list[Table], rows: np.ndarray, config: TableConfig, request: Request
) -> DataInfo:
    """Learn all that describes the inputs from `rows`, and the classes from the whole file."""
    table, roles = train.store, train.store.roles
    _refuse_unused_keys(config, roles)
    review.refuse_free_text(table, config)
    warnings = review.row_number_warnings(table)
    warnings += review.shared_group_warnings(table, others, config.group)
    warnings += [ZERO_WEIGHTS] if table.weights is not None and not table.weights.any() else []
    for warning in warnings:
        request.warn(warning)

    texts = (roles.texts, TextCodec.fit(config.sequence_length, request)) if roles.texts else None
    images = None
    if roles.images:
        natural = typical_shape(table.image_shapes[:, rows].reshape(-1, 3))
        images = roles.images, ImageCodec.fit(natural, config, None)
    values = {name: table.inputs[name][rows] for name in roles.vector}
    info = TableCodec.fit(values, texts, images, **_file_options(table, config))
    info = replace(info, fingerprint=train.fingerprint)
    if len(config.label) == 1:
        info = replace(info, label_name=config.label[0])
    if table.masks:
        surveyed = [one.masks for one in (table, *others) if one.masks]
        info = replace(info, target_shape=info.input_shape[:2])
        return request.targets.fit_masks(info, surveyed, None)
    if len(config.label) == 1 and not request.targets.allows_empty:
        info = _fit_only_label(info, table, rows, config)
    return request.targets.fit_columns(info, table.labels, rows, None)


def _fit_only_label(
    info: DataInfo, table: Table, rows: np.ndarray, config: TableConfig
) -> DataInfo:
    ((name, labels),) = table.labels.items()
    if labels.values.dtype != object:
        scaling = learn_scaling(name, labels.values[rows])
        return replace(info, target_mean=scaling.mean, target_deviation=scaling.deviation)
    if not match_name(name, config.categorical) and look_unique(labels.values):
        raise UserError(
            f"{labels.source}: {len(set(labels.values)):,} different labels in "
            f"{len(labels.values):,} rows are too many to be classes. {NO_CLASS}"
        )
    return info


def _file_options(table: Table, config: TableConfig) -> dict[str, Any]:
    """What `gacli predict` needs in order to read another file like this one."""
    options = config.model_dump(include={"delimiter", "decimal", "encoding"})
    if config.columns or config.header != "auto":
        renamed = config.columns or config.header is False
        names = list(table.sheet.cells.columns) if renamed else []
        options |= {"header": config.header, "column_names": names}
    optional = {
        "date_order": table.roles.date_order,
        "image_dir": config.image_dir,
        "id": config.id,
    }
    return options | {key: str(value) for key, value in optional.items() if value}


def _refuse_unused_keys(config: TableConfig, roles: Roles) -> None:
    used = {"images": roles.images, "texts": roles.texts, "dates": "date" in roles.vector.values()}
    for kind, keys in _KEYS_OF.items():
        for key in keys:
            if not used[kind] and getattr(config, key) != TableConfig.model_fields[key].default:
                raise UserError(
                    f"dataset.{key} is for {kind}, and no column of '{config.path}' is read as "
                    f"such. List one in dataset.{kind}, or remove the key."
                )


def _require_like_saved(codec: TableCodec, config: TableConfig) -> None:
    if codec.texts and config.sequence_length != codec.text.length:
        raise UserError(
            f"The run read {codec.text.length} tokens. Leave dataset.sequence_length as is."
        )
    if codec.images:
        asked = ImageCodec.fit(codec.image.shape, config, None)
        if asked.shape != codec.image.shape:
            raise UserError(
                f"The run read {codec.image.describe()}. Leave dataset.image_size and "
                "dataset.channels as they are."
            )
