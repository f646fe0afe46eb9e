"""The reader of records: every format, shards, quotes and limits."""

import bz2
import csv
import gzip
import io
import json
import lzma
import random
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pytest

from gacli.data.codec import codec_for
from gacli.data.targets import Identities
from gacli.errors import UserError
from gacli.records import (
    Expected,
    ReadOptions,
    delimited,
    find_shards,
    json_files,
    read_columns,
    stream_records,
    streams,
)
from tests.data.new_files import batches

FRAME = pd.DataFrame(
    {
        "text": [f'{n} says "é", twice' for n in range(7)],
        "answer": [f"line {n}\nand more" for n in range(7)],
        "size": [1.234, None, 3, 4.125, 5, 6, 7],
        "day": [f"2024-03-0{n + 1}" for n in range(7)],
        "label": np.arange(7) % 2,
    }
)
WRITERS = {
    "csv": lambda frame, file: frame.to_csv(file, index=False),
    "tsv": lambda frame, file: frame.to_csv(file, index=False, sep="\t"),
    "jsonl": lambda frame, file: frame.to_json(file, orient="records", lines=True),
    "json": lambda frame, file: frame.to_json(file, orient="records", indent=1),
    "parquet": lambda frame, file: frame.to_parquet(file),
    "xlsx": lambda frame, file: frame.astype({"day": "M8[s]"}).to_excel(file, index=False),
}


def zipped(content):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("data", content)
    return file.getvalue()


PACKERS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": lambda content: pa.compress(content, "zstd", asbytes=True),
    "zip": zipped,
}
SOURCES = {
    "table": ("classification", {"label": "label", "texts": ["text", "answer"]}),
    "text": ("classification", {}),
    "pairs": (Identities("embedding"), {"anchor": "text", "ignore": "label"}),
}


@pytest.fixture
def save(tmp_path):
    def save(name, content=FRAME):
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, pd.DataFrame):
            WRITERS[name.split(".")[1]](content, file := io.BytesIO())
            content = file.getvalue()
        content = content.encode() if isinstance(content, str) else content
        path.write_bytes(PACKERS.get(path.suffix[1:], bytes)(content))
        return path

    return save


@pytest.fixture
def source(load):
    def source(path, name="text", **keys):
        task, own = SOURCES[name]
        return load(name, task, path=path, **own, **keys)

    return source


def rows_of(path, **options):
    return [
        list(one.value.values())
        for one in stream_records(find_shards(path), ReadOptions(**options))
    ]


@pytest.mark.parametrize("name", SOURCES)
def test_every_format_whole_or_in_packed_shards_gives_the_same_data(save, source, name):
    clean = source(save("clean.csv"), name)
    for suffix, packed in zip(WRITERS, [*PACKERS, "gz"], strict=True):
        save(f"{suffix}/part-10.{suffix}.{packed}", FRAME[4:].iloc[:, ::-1])
        folder = save(f"{suffix}/part-9.{suffix}", FRAME[:4]).parent
        for path in (save(f"whole.{suffix}"), folder):
            assert source(path, name).train.fingerprint == clean.train.fingerprint, path
        [(names, _)] = batches(codec_for(clean.info), folder)
        assert names[4].startswith(f"part-10.{suffix}.{packed}:") and len(names) == 7
        ids = codec_for(clean.info).ids(folder / "part-*", "label")[1]
        assert list(map(int, ids)) == FRAME.label.tolist()


@pytest.fixture
def hub_set(save, tmp_path):
    shards = {"train-00000-of-00002": 0, "train-00001-of-00002": 2, "validation-00000-of-00001": 4}
    for name, start in shards.items():
        save(f"set/data/{name}.parquet", FRAME[start : start + 2])
    save("set/data/test-00000-of-00001.parquet", FRAME[6:])
    for name in ("README.md", "dataset_infos.json", ".cache/train.json"):
        save(f"set/{name}", "{}")
    return tmp_path / "set"


@pytest.mark.parametrize("pattern", ["", "data/*.parquet", "**/*"])
def test_shards_serve_the_split_that_they_are_named_for(hub_set, source, pattern):
    def texts(data):
        return ["".join(split.name_of(i)[0] for i in range(split.size)) for split in data.splits]

    path = hub_set / pattern
    assert texts(source(path)) == ["0123", "45"]
    assert texts(source(path, test_path=path)) == ["0123", "45", "6"]


def test_a_folder_in_doubt_is_refused(hub_set, save, source):
    def refused(message, path=hub_set, **keys):
        with pytest.raises(UserError, match=message):
            source(path, **keys)

    refused("only shards named test", hub_set / "data/test-*")
    refused("names no file that ends in", hub_set / "data/*.csv")
    refused("is the training file", hub_set, validation_path=hub_set / "data/*1-of-00002.parquet")
    for name, message in {
        "notes.csv": "'notes.csv', whose name gives no split",
        "train.csv": "several formats",
        "other/train-00000-of-00001.parquet": "several sets",
    }.items():
        extra = save(f"set/{name}")
        refused(message)
        extra.unlink()
    (hub_set / "data/train-00001-of-00002.parquet").unlink()
    refused("1 files of a set of 2 shards")


@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
def test_only_columns_that_are_read_must_be_in_every_shard(save, source, suffix):
    save(f"set/a.{suffix}", FRAME[:4].drop(columns="size"))
    folder = save(f"set/b.{suffix}", FRAME[4:].rename(columns=str.upper)).parent
    with pytest.raises(UserError, match=rf"a.{suffix}' has no column 'SIZE', which 'b.{suffix}'"):
        source(folder, "table")
    assert source(folder, "table", ignore="size", validation_fraction=0).train.size == 7
    assert source(folder).info == source(save("clean.csv")).info


@pytest.mark.parametrize("name", SOURCES)
@pytest.mark.parametrize("key", ["validation_path", "test_path"])
def test_the_training_data_is_not_scored_under_another_name(save, source, name, key):
    path = save("a.csv")
    for other in (path, save("b.csv"), save("b.parquet"), save("b.jsonl", FRAME[::-1])):
        with pytest.raises(UserError, match=r"is the training (file|data)"):
            source(path, name, **{key: other})
    assert source(path, name, **{key: path}, legacy_reading=True).splits[-1].size == 7


def test_arrays_are_not_validated_on_themselves(load, tmp_path):
    x, y = np.arange(6.0), np.arange(6) % 2
    np.savez(tmp_path / "a.npz", x_train=x, y_train=y, x_test=x, y_test=y)
    with pytest.raises(UserError, match="The validation data is the training data"):
        load("arrays", path=tmp_path / "a.npz")


def test_a_workbooks_sheet_is_the_one_with_the_columns(tmp_path):
    def read(sheets, **options):
        book = openpyxl.Workbook()
        for name, rows in sheets.items():
            sheet = book.create_sheet(name)
            for row in rows:
                sheet.append(row)
            sheet["B5"].number_format = "0.0%"
        book.save(path := tmp_path / "book.xlsx")
        return read_columns(find_shards(path), ReadOptions(**options), Expected(["y"])).values("y")

    data = [["Title"], [], ["x", "y"], [1, 2.5], [2, 0.123], [3]]
    assert read({"notes": [["see", "there"]], "data": data}) == ["2.5", "12.3%", ""]
    two = {"a": data, "b": [["x", "y"], [1, "#DIV/0!"]]}
    assert read(two, sheet="B") == ["#DIV/0!"]
    with pytest.raises(UserError, match=r"sheets 'a', 'b', and each could.*dataset\.sheet"):
        read(two)
    with pytest.raises(UserError, match="cell B2: the formula has no saved result"):
        read({"a": [["x", "y"], [1, "=A2*2"]]})


@pytest.mark.parametrize("delimiter", ",;\t")
def test_quoted_cells_read_back_as_written(save, delimiter):
    draw, pieces = random.Random(0), ['"', '" ', " ", delimiter, "a", "\n"]
    for padding in ("", "  ") * 10:
        rows = [[f"<{''.join(draw.choices(pieces, k=6))}>" for _ in "ab"] for _ in range(9)]
        lines = (delimiter.join(f"{quote(cell)}{padding}" for cell in row) for row in rows)
        path = save("a.csv", "\n".join([f"a{delimiter}b", *lines]))
        assert rows_of(path, delimiter=delimiter) == rows


def quote(cell):
    csv.writer(file := io.StringIO(), quoting=csv.QUOTE_ALL, lineterminator="").writerow([cell])
    return file.getvalue()


@pytest.mark.parametrize("delimiter", "\t|")
@pytest.mark.parametrize(
    "texts",
    [
        ['"It is late," she said.', '"Hi"'],
        ['"never closed', "b"],
        ['"opens', 'a 5" disk', 'closes"'],
        ['"Hi"', 'say "no"'],
    ],
)
def test_unquoted_cells_read_back_as_written(save, delimiter, texts):
    rows = [[text, f"row {n}"] for n, text in enumerate(texts)]
    for own in (rows, [row[::-1] for row in rows]):
        body = "\n".join(map(delimiter.join, own))
        assert rows_of(save("a.tsv", f"a{delimiter}b\n{body}")) == own
        assert rows_of(save("a.tsv", body), header=False) == own


def test_arrows_parser_gives_the_rows_of_pythons_or_leaves_the_file_to_it(tmp_path, monkeypatch):
    monkeypatch.setattr(delimited, "PLAIN_LINES", 2)
    draws, path, taken = random.Random(0), tmp_path / "cells.csv", 0
    plain = ["", "1", "NA", "null", "é", "x y", '"x,y;z"', "a", "b", "\\", "'", "#"]
    odd = [" 1", "1\u00a0", "e\u0301", '""', '" x"', '"x""y"', 'x"y', '"x', '"x\ny"', "\u200b", ","]
    for _ in range(400):
        mark = draws.choice(",;\t|")
        cells = draws.choices(plain + odd, [8] * len(plain) + [1] * len(odd), k=6)
        body = "\n".join(mark.join(cells[at : at + 2]) for at in (0, 2, 4))
        path.write_text(f"a{mark}b\n{body}" + draws.choice(["", "\n", "\r\n", "\n\n"]), "utf-8")
        options = ReadOptions(delimiter=mark, header=True, quotes="csv")
        grid = delimited.open_delimited(path, Expected(["a", "b"]), options)
        if columns := grid.read_at_once():
            rows = map(list, zip(*(one.to_pylist() for one in columns), strict=True))
            assert list(enumerate(rows, start=2)) == list(grid.rows)
            taken += 1
    assert taken > 100


def test_a_quote_that_could_swallow_a_row_needs_the_key(save):
    path = save("a.tsv", 'a\tb\n1\t"x\n2\ty"\n')
    with pytest.raises(UserError, match=r"dataset\.quotes=plain.*dataset\.quotes=csv"):
        rows_of(path)
    assert rows_of(path, quotes="plain") == [["1", '"x'], ["2", 'y"']]
    assert rows_of(path, expect_plain_quotes=True) == [["1", '"x'], ["2", 'y"']]
    assert rows_of(path, quotes="csv") == rows_of(path, legacy_reading=True) == [["1", "x\n2\ty"]]


@pytest.mark.parametrize(
    "name", [*(f"a.csv.{packed}" for packed in PACKERS), "a.xlsx", "a.parquet"]
)
def test_a_file_that_unpacks_too_far_or_is_cut_short_is_refused(save, monkeypatch, name):
    path = save(name)
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(UserError, match="is not a whole"):
        rows_of(path)
    monkeypatch.setattr(streams, "FREE_BYTES", 10_000)
    monkeypatch.setattr(streams, "MAX_EXPANSION", 5)
    with pytest.raises(UserError, match="unpacks to over 5 times"):
        read_columns(
            find_shards(save(name, FRAME.assign(x="x" * 30_000).iloc[[0] * 40])),
            ReadOptions(),
            Expected(),
        )


def test_a_json_array_is_read_through_a_window(save, monkeypatch):
    monkeypatch.setattr(json_files, "MAX_LINE_CHARACTERS", 1000)
    records = [{"n": n, "text": "é]," * (n % 100)} for n in range(2000)]
    assert rows_of(save("a.json", json.dumps(records))) == [list(r.values()) for r in records]
    for content, message in {
        '[{"a": 1},\n{"a": }]': r"item 2 \(line 2\): Expecting value",
        '[{"a": 1},': "the file ends before its array does",
        '[{"a": 1}] and more': "text follows the array's end",
        json.dumps([{"a": "x" * 200_000}]): "over the limit of 1,000 characters",
    }.items():
        with pytest.raises(UserError, match=message):
            rows_of(save("a.json", content))
