from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

from gacli.data.table.columns import learn_column
from gacli.data.table.sheet import Sheet
from gacli.data.table.values import Notation, read_values
from gacli.errors import UserError
from gacli.records import Columns, ReadOptions, Shards

DAYS = [
    *("%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%y", "%m/%d/%y"),
    *("%-d.%-m.%Y", "%-m/%-d/%Y", "%d-%m-%Y", "%d-%b-%y", "%d%b%Y", "%-d %B %Y", "%b. %-d, %Y"),
    *("%A, %B %-d, %Y", "%a %d %b %Y", "%Y年%-m月%-d日"),
]
CLOCKS = ["", " %H:%M:%S", "T%H:%M:%S.000Z", " %-I:%M:%S %p", ", %H:%M:%S +01:00"]


def read(order=None, kind="any", **columns):
    cells = pd.DataFrame(columns, dtype="string")
    source = Columns(Shards(Path("t.csv"), (), Path()), ReadOptions(), names=list(columns))
    source.add_file(Path("t.csv"), "row", range(2, len(cells) + 2))
    sheet = Sheet(source, cells, np.arange(len(cells)), frozenset(), {})
    values = read_values(sheet, dict.fromkeys(columns, kind), Notation(date_order=order)).columns
    return {name: column.tolist() for name, column in values.items()}


def test_every_spelling_gives_the_time_that_was_written():
    random = np.random.default_rng(0)
    for place, day in enumerate(DAYS):
        for clock in ("", CLOCKS[1 + place % 4]):
            seconds = random.integers(0, 50 * 365 * 86_400, 30).tolist()
            times = [datetime(1985, 1, 1) + timedelta(seconds=one) for one in seconds]
            times = times if clock else [datetime(*time.timetuple()[:3]) for time in times]
            cells = [time.strftime(day + clock) for time in times]
            assert read(when=[*cells, "", "N/A"]) == {"when": [*times, None, None]}, cells[0]


def test_ordinals_noon_and_midnight():
    cells = ["March 1st, 2024 12:05 AM", "22nd of Sept 2024 at 12:05 p.m."]
    assert read(when=cells)["when"] == [datetime(2024, 3, 1, 0, 5), datetime(2024, 9, 22, 12, 5)]


def test_an_open_order_needs_the_key_or_another_column():
    cells = ["03/03/2024", "01/02/2024"]
    with pytest.raises(UserError, match=r"row 3.*2024-02-01 or 2024-01-02.*dataset.date_order"):
        read(when=cells)
    assert read("month_first", when=cells)["when"][1] == datetime(2024, 1, 2)
    assert read(when=cells, paid=["13/01/2024", ""])["when"][1] == datetime(2024, 2, 1)
    with pytest.raises(UserError, match="day_first or year_first"):
        read(when=["24-03-01"])
    assert read("year_first", when=["24/03/01"])["when"] == [datetime(2024, 3, 1)]


@pytest.mark.parametrize(
    ("cell", "message"),
    [("01/13/2024", "another order"), ("31/02/2024", "not a date"), ("today", "not a date")],
)
def test_a_stray_cell_is_named(cell, message):
    with pytest.raises(UserError, match=f"row 4, column 'when': '{cell}'.*{message}"):
        read(when=["13/01/2024", "14/01/2024", cell])


def test_digits_alone_are_a_date_only_when_listed():
    assert read(when=["20240301"])["when"] == [20240301]
    assert read(kind="date", when=["20240301"])["when"] == [datetime(2024, 3, 1)]


def test_the_features_in_training_and_in_serving():
    times = np.array(["2024-01-01T06:00", "1969-07-02T18:00", "NaT"], "datetime64[s]")
    column = learn_column("when", times)
    features = column.encode(seconds := column.prepare(times))
    monday, wednesday = np.eye(7)[[4, 6]]
    expected = [  # trend, gap, weekday, the sines of year and day, their cosines
        [1, 0, *monday, 0, 1, 1, 0],
        [-1, 0, *wednesday, 0, -1, -1, 0],
        [0, 1, *np.zeros(11)],
    ]
    np.testing.assert_allclose(features, expected, atol=0.02)  # A year is no whole number of days.
    np.testing.assert_allclose(column.serve(tf.constant(seconds)), features, atol=1e-6)
    assert column.preview(features[1]) == "(-1.000, Wed, 50% of the year, 75% of the day)"
