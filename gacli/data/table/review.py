"""Say how a table's columns were read, and point out those that were probably not meant so."""

from collections.abc import Sequence

import numpy as np

from gacli.config.schema.datasets.records import TableConfig
from gacli.data.labels import listed, look_unique, note_near_twins
from gacli.data.sheet_header import match_name
from gacli.data.table.codec import TableCodec
from gacli.data.table.columns import CategoryColumn, DateColumn, NumberColumn
from gacli.data.table.reading import Table
from gacli.errors import UserError

MAX_UNASKED_CATEGORIES = 1000
# Fewer rows could be distinct whole numbers by chance.
LEAST_COUNTED_ROWS = 20


def refuse_free_text(table: Table, config: TableConfig) -> None:
    texts = [
        name
        for name, kind in table.roles.vector.items()
        if kind == "category"
        and not match_name(name, config.categorical)
        and (look_unique(cells := table.inputs[name]) or len(set(cells)) > MAX_UNASKED_CATEGORIES)
    ]
    if texts:
        values = table.inputs[texts[0]]
        others = f" The same goes for {listed(texts[1:])}." if len(texts) > 1 else ""
        raise UserError(
            f"{table.sheet.place(0, texts[0])}: '{values[0][:80]}' is one of {len(set(values)):,} "
            f"different texts, so this looks like a name, date or identifier.{others} List such a "
            "column in dataset.ignore, or in dataset.categorical to give each text an input. "
            "With dataset=table, dataset.texts learns from its words, dataset.images reads the "
            "files that it names, and dataset.id carries it into predictions."
        )


def row_number_warnings(table: Table) -> list[str]:
    return [
        f"The column '{name}' looks like a row number, which a model can learn by heart. If it is "
        "one, list it in dataset.ignore."
        for name, kind in table.roles.vector.items()
        if kind == "number" and _counts_rows(table.inputs[name])
    ]


def _counts_rows(values: np.ndarray) -> bool:
    """Whether they are distinct whole numbers with few gaps, in any order."""
    return (
        len(values) >= LEAST_COUNTED_ROWS
        and bool((values % 1 == 0).all())
        and len(np.unique(values)) == len(values) > np.ptp(values) / 2
    )


def shared_group_warnings(train: Table, others: Sequence[Table], group: str | None) -> list[str]:
    if (trained := train.cells(group)) is None:
        return []
    return [
        f"'{other.sheet.path}' shares {len(shared):,} of its groups with the training file, such "
        f"as '{min(shared)[:80]}', so its score will be too good."
        for other in others
        if (cells := other.cells(group)) is not None and (shared := set(cells) & set(trained))
    ]


def describe_columns(table: Table, codec: TableCodec, config: TableConfig) -> list[str]:
    categorical = [column for column in codec.columns if isinstance(column, CategoryColumn)]
    order = f" ({table.roles.date_order.replace('_', ' ')})" if table.roles.date_order else ""
    lists = {
        "Read as categories": [f"{c.name} ({len(c.categories)})" for c in categorical],
        f"Read as dates{order}": [c.name for c in codec.columns if isinstance(c, DateColumn)],
        "Gaps filled with the mean": [
            c.name for c in codec.columns if isinstance(c, NumberColumn) and c.flag_missing
        ],
    }
    notices = [f"{what}: {listed(names)}." for what, names in lists.items() if names]
    for column in categorical:
        notices += note_near_twins(column.categories, f"categories of '{column.name}'")
    for name in codec.texts:
        lengths = codec.count_tokens(table.inputs[name])
        if cut := (lengths > codec.text.length).sum():
            notices.append(
                f"{cut:,} of {len(lengths):,} texts in '{name}' are cut to dataset.sequence_length="
                f"{codec.text.length} tokens; the longest has {lengths.max():,}."
            )
    is_resized = codec.images and (table.image_shapes[..., :2] != codec.image.shape[:2]).any()
    return notices + ([codec.image.resizing_notice] if is_resized and not config.image_size else [])
