"""A sweep's CSV files: its jobs, each setting's mean over the folds, and their predictions."""

import csv
import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from gacli.config.metric_names import overall
from gacli.runs.files import replacing
from gacli.runs.ranking import FOLD, Repeats, Row
from gacli.runs.spreadsheet import RowWriter


def write_summary(rows: Sequence[Row], path: Path) -> None:
    keys = _distinct(key for row in rows for key in row.settings)
    metrics = _distinct(name for row in rows for name in row.state.metrics)
    with _table(path) as table:
        table.writerow(["job", "status", *keys, *metrics, "steps", "error"])
        for row in rows:
            state = row.state
            cells = [*map(row.settings.get, keys), *map(state.value, metrics)]
            table.writerow([row.job.number, state.status, *cells, state.steps, state.cause])


def write_means(groups: Sequence[Repeats], path: Path) -> None:
    keys = _distinct(key for group in groups for key in group.settings)
    reported = (name for group in groups for one in group.states.values() for name in one.metrics)
    metrics = overall(_distinct(reported))
    figures = [f"{name}_{figure}" for name in metrics for figure in ("mean", "std")]
    with _table(path) as table:
        table.writerow([*keys, "jobs", "finished", *figures])
        for group in groups:
            finished = sum(one.status == "finished" for one in group.states.values())
            values = [value for name in metrics for value in (group.mean(name), group.spread(name))]
            settings = map(group.settings.get, keys)
            table.writerow([*settings, len(group.states), finished, *values])


def merge_predictions(rows: Sequence[Row], path: Path) -> bool:
    """Join the finished jobs' files, by setting and in the data's order. False if there is none."""
    by_setting: dict[tuple[tuple[str, str], ...], list[Path]] = {}
    for row in rows:
        if row.state.status == "finished" and (file := row.job.folder.out_of_fold).is_file():
            setting = tuple(item for item in row.settings.items() if item[0] != FOLD)
            by_setting.setdefault(setting, []).append(file)
    if not by_setting:
        return False
    keys = _distinct(key for setting in by_setting for key, _ in setting)
    firsts = (itertools.islice(_read(file), 1) for files in by_setting.values() for file in files)
    columns = _distinct(name for first in firsts for record in first for name in record)
    with _table(path) as table:
        table.writerow([*keys, *columns])
        for setting, files in by_setting.items():
            records = [record for file in files for record in _read(file)]
            values = [dict(setting).get(key) for key in keys]
            for record in sorted(records, key=lambda record: int(record["index"])):
                table.writerow([*values, *map(record.get, columns)])
    return True


def _read(path: Path) -> Iterator[dict[str, str]]:
    with path.open(encoding="utf-8", errors="replace", newline="") as file:
        yield from csv.DictReader(file)


@contextmanager
def _table(path: Path) -> Iterator[RowWriter]:
    with (
        replacing(path) as scratch,
        scratch.open("w", encoding="utf-8", errors="replace", newline="") as file,
    ):
        yield RowWriter(file)


def _distinct(names: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(names))
