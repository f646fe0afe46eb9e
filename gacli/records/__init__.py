"""The one reader of records: CSV, JSON Lines, JSON, Parquet and Excel, in one file or in shards.

It needs no TensorFlow, and imports pyarrow and openpyxl only for their formats.
"""

from gacli.records.header import Expected
from gacli.records.json_files import Record
from gacli.records.options import ReadOptions, match_name, no_such_column
from gacli.records.reader import (
    Columns,
    holds_records,
    options_for_new_file,
    read_columns,
    stream_records,
)
from gacli.records.shards import Shards, find_shards, find_splits, names_files
from gacli.records.streams import read_lines

__all__ = [
    "Columns",
    "Expected",
    "ReadOptions",
    "Record",
    "Shards",
    "find_shards",
    "find_splits",
    "holds_records",
    "match_name",
    "names_files",
    "no_such_column",
    "options_for_new_file",
    "read_columns",
    "read_lines",
    "stream_records",
]
