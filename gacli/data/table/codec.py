"""The codec of tables.

Numbers, categories and dates make one vector. Each column of texts or images is an input of its
own. A table with several inputs gives a dict of them.
"""

import keyword
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from gacli.data.base import DataInfo, NewInputs, Tokenizer
from gacli.data.codec import Codec, Notify
from gacli.data.images.codec import ImageCodec
from gacli.data.images.files import is_image
from gacli.data.labels import listed
from gacli.data.table.columns import CategoryColumn, Kind, learn_column, saved_column
from gacli.data.table.image_paths import find_images
from gacli.data.table.sheet import Sheet, read_sheet
from gacli.data.table.values import Notation, read_values, respelled
from gacli.data.text.codec import TextCodec
from gacli.messages import counted
from gacli.records import Expected, ReadOptions, find_shards, match_name, names_files

FEATURES = "features"


class TableCodec(Codec):
    def __init__(self, info: DataInfo, tokenizer: Tokenizer | None = None) -> None:
        super().__init__(info, tokenizer)
        self.columns = [saved_column(fields) for fields in info.preprocessing["columns"]]
        self.texts: list[str] = info.preprocessing.get("texts", [])
        self.images: list[str] = info.preprocessing.get("images", [])

    @classmethod
    def fit(
        cls,
        values: Mapping[str, np.ndarray],
        texts: tuple[Sequence[str], TextCodec] | None,
        images: Mapping[str, ImageCodec],
        **file_options: Any,
    ) -> DataInfo:
        """`values` are the vector's training rows, and `file_options` say how they were read."""
        columns = [learn_column(name, cells) for name, cells in values.items()]
        options = {"columns": [asdict(column) for column in columns], **file_options}
        info = DataInfo(kind="table", input_shape=(), input_dtype="float32")
        if texts:
            names, text = texts
            options |= {"texts": list(names), "sequence_length": text.length}
            options |= text.info.preprocessing
            info = replace(info, vocabulary_size=text.info.vocabulary_size, pad_id=text.info.pad_id)
        if images:
            options |= {
                "images": list(images),
                "image_shape": list(next(iter(images.values())).shape),
                "image_options": {name: one.info.preprocessing for name, one in images.items()},
            }
        info = replace(info, preprocessing=options)
        inputs = cls(info)._describe_inputs()
        if len(inputs) > 1:
            return replace(info, inputs=inputs)
        (only,) = inputs.values()
        return replace(info, input_shape=tuple(only["shape"]), input_dtype=only["dtype"])

    def _describe_inputs(self) -> dict[str, dict[str, Any]]:
        def entry(kind: str, shape: Sequence[int], dtype: str = "float32") -> dict[str, Any]:
            return {"kind": kind, "shape": list(shape), "dtype": dtype}

        width = sum(column.width for column in self.columns)
        return {
            **({FEATURES: entry("vector", [width])} if self.columns else {}),
            **{self._keys[c]: entry("text", [self.text.length], "int32") for c in self.texts},
            **{self._keys[c]: entry("image", self.image.shape) for c in self.images},
        }

    @cached_property
    def text(self) -> TextCodec:
        shape = (self.info.preprocessing["sequence_length"],)
        return TextCodec(replace(self.info, input_shape=shape), self._tokenizer)

    @cached_property
    def image_codecs(self) -> dict[str, ImageCodec]:
        """Each column of images has a scale of its own, and all have one shape."""
        keys, codecs = self.info.preprocessing, {}
        for name in self.images:
            shape, own = tuple(keys["image_shape"]), keys.get("image_options", {}).get(name, {})
            info = DataInfo(kind="images", input_shape=shape, input_dtype="float32")
            codecs[name] = ImageCodec(
                replace(info, preprocessing=own, pixel_range=self.info.pixel_range)
            )
        return codecs

    @property
    def image(self) -> ImageCodec:
        """The codec of the first column of images."""
        return self.image_codecs[self.images[0]]

    @property
    def kinds(self) -> dict[str, Kind]:
        """Of the columns in the vector."""
        return {column.name: column.kind for column in self.columns}

    @cached_property
    def _names(self) -> dict[str, str]:
        """Each input column's name as an identifier, for a server's clients."""
        names: dict[str, str] = {}
        for column in (*self.kinds, *self.texts, *self.images):
            name = re.sub(r"[^a-z0-9]+", "_", column.lower()).strip("_")
            if not name[:1].isalpha() or keyword.iskeyword(name):
                name = f"column_{name}"
            while name in names.values():
                name += "_"
            names[column] = name
        return names

    @cached_property
    def _keys(self) -> dict[str, str]:
        """The model's input for each text or image. The suffix keeps it from any layer's name."""
        kinds = dict.fromkeys(self.texts, "text") | dict.fromkeys(self.images, "image")
        return {column: f"{self._names[column]}_{kind}" for column, kind in kinds.items()}

    def describe(self) -> str:
        parts = [f"{counted(len(self.columns), 'column')} ({listed(list(self.kinds))})"]
        parts = parts if self.columns else []
        parts += [f"{self.text.describe()} in {listed(self.texts)}"] if self.texts else []
        parts += [f"{one.describe()} in {listed([c])}" for c, one in self.image_codecs.items()]
        return " and ".join(parts)

    def preview(self, inputs: Any) -> str:
        """Each number as it is scaled, each one-hot category by its name, and each text."""
        by_name = inputs if self.info.inputs else dict.fromkeys(self._describe_inputs(), inputs)
        cells, start = [], 0
        for column in self.columns:
            own = by_name[FEATURES][start : (start := start + column.width)]
            cells.append(f"{column.name}={column.preview(own)}")
        cells += [f"{c}={self.text.preview(by_name[self._keys[c]])}" for c in self.texts]
        cells += [f"{c}={self.image.preview(by_name[self._keys[c]])}" for c in self.images]
        return "  ".join(cells)

    def prepare(self, values: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Number the categories once. One-hot vectors are made per batch, as they can be large."""
        vector = {column.name: column.prepare(values[column.name]) for column in self.columns}
        return vector | {name: values[name] for name in (*self.texts, *self.images)}

    def respell(self, values: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Match a later file's categories to those of training, whichever program saved it."""
        columns = (one for one in self.columns if isinstance(one, CategoryColumn))
        return {**values, **{c.name: respelled(values[c.name], c.categories) for c in columns}}

    def count_tokens(self, texts: np.ndarray) -> np.ndarray:
        return np.array([len(self.text.tokenize(text)) for text in texts], np.int64)

    def encode_rows(self, prepared: Mapping[str, np.ndarray], rows: np.ndarray) -> Any:
        inputs = {self._keys[c]: self.text.encode(prepared[c][rows].tolist()) for c in self.texts}
        inputs |= {
            self._keys[c]: self.image_codecs[c].encode(prepared[c][rows].tolist())
            for c in self.images
        }
        if features := [column.encode(prepared[column.name][rows]) for column in self.columns]:
            inputs[FEATURES] = np.concatenate(features, axis=1, dtype=np.float32)
        return inputs if self.info.inputs else inputs.popitem()[1]

    def read(self, path: Path, notify: Notify) -> NewInputs:
        if self._is_images(path):
            return self.image.read(path, notify)
        options, sheet = self.info.preprocessing, self._read_sheet(path, list(self._names))
        kinds: dict[str, Kind] = {**self.kinds, **dict.fromkeys(self.texts, "category")}
        notation = Notation.from_keys(options)
        values = self.respell(read_values(sheet, kinds, notation, bool(notation.percents)).columns)
        folders = (options.get("image_dir"), sheet.source.shards.folder)
        roots = [Path(folder) for folder in folders if folder]
        values |= {name: find_images(sheet, name, roots, notify) for name in self.images}
        prepared = self.prepare(values)
        for column in (one for one in self.columns if isinstance(one, CategoryColumn)):
            if len(new := values[column.name][prepared[column.name] < 0]):
                notify(
                    f"'{column.name}' has {counted(len(new), 'cell')} with a category that "
                    f"training never saw, such as '{new[0][:80]}'. The model gets none of its "
                    "categories there."
                )
        is_one = self._takes_one_image
        names = list(map(str, values[self.images[0]])) if is_one else sheet.source.names_of_all()
        return NewInputs(names, lambda rows: self.encode_rows(prepared, rows))

    def ids(self, path: Path, name: str | None) -> tuple[str, list[Any]] | None:
        """Return the column `name`, or by default `dataset.id` if the file has that."""
        if self._is_images(path):
            return super().ids(path, name)
        if not (wanted := name or self.info.preprocessing.get("id")):
            return None
        sheet = self._read_sheet(path, [wanted])
        column = sheet.column(name) if name else sheet.find(wanted)
        return (column, sheet.cells[column].tolist()) if column else None

    def _is_images(self, path: Path) -> bool:
        """Whether the input of `gacli predict` is images, and no table that names them."""
        if not self._takes_one_image:
            return False
        return is_image(path) or (
            path.is_dir() and (not names_files(str(path)) or any(map(is_image, path.rglob("*"))))
        )

    @property
    def _takes_one_image(self) -> bool:
        return bool(self.images) and not self.info.inputs

    def _read_sheet(self, path: Path, kept: Sequence[str]) -> Sheet:
        keys = self.info.preprocessing
        options = ReadOptions.from_keys({**keys, "columns": keys.get("column_names", ())})
        expected = Expected(list(self._names), label=self.info.label_name)
        return read_sheet(find_shards(path), options, expected, lambda n: match_name(n, kept))

    def serving_specs(self, example: Any) -> list[tf.TensorSpec]:
        """An input per column, so that a client sends a row as it stands in the table."""

        def spec(column: str) -> tf.TensorSpec:
            name = self._names[column]
            if column in self.texts:
                return tf.TensorSpec([None, self.text.length], tf.int32, name)
            if column in self.images:
                return tf.TensorSpec([None, *self.image.shape], tf.float32, name)
            is_text = self.kinds[column] == "category"
            return tf.TensorSpec([None], tf.string if is_text else tf.float64, name)

        return list(map(spec, self._names))

    def serve(self, inputs: Sequence[tf.Tensor]) -> Any:
        by_column = dict(zip(self._names, inputs, strict=True))
        served = {key: by_column[name] for name, key in self._keys.items()}
        served |= {self._keys[c]: one.serve(by_column[c]) for c, one in self.image_codecs.items()}
        if features := [column.serve(by_column[column.name]) for column in self.columns]:
            served[FEATURES] = tf.concat(features, axis=1)
        return served if self.info.inputs else served.popitem()[1]
