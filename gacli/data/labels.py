"""Labels as a file gives them: a class name or a number for each example."""

import unicodedata
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from gacli.errors import UserError

SKIP_UNLABELLED = "or set dataset.skip_unlabelled=true to leave such rows out"


class LabelList(str):
    """The JSON text of a label that a file gave as a list."""


@dataclass(frozen=True)
class Labels:
    values: np.ndarray
    """Numbers, with NaN for a missing one, or strings, with "". Strings are held as objects,
    since a string array would give every label the longest one's size."""
    source: str
    """Where they come from, for messages."""
    place: Callable[[int], str]
    """Where the label at an index stands, for messages."""
    if_missing: str = f"the label is missing. Fill it in, {SKIP_UNLABELLED}."
    """What to say of a missing label, if the task needs every one."""
    if_too_many: str | None = None
    """What to advise if the labels repeat too seldom to be classes. None accepts any number."""

    @property
    def present(self) -> np.ndarray:
        """Whether each example has a label."""
        return self.values != "" if self.values.dtype == object else ~np.isnan(self.values)

    def require_one_each(self) -> None:
        """Refuse a missing label, or a list of them."""
        if not (present := self.present).all():
            raise UserError(f"{self.place(int(present.argmin()))}: {self.if_missing}")
        for index, label in enumerate(self.values if self.values.dtype == object else ()):
            if isinstance(label, LabelList):
                raise UserError(
                    f"{self.place(index)}: the label must be one string or number, or a list under "
                    "task=multi_label."
                )


def as_names(values: np.ndarray) -> np.ndarray:
    """Turn labels that were read as numbers into strings. A missing one is empty."""
    if values.dtype == object:
        return values
    return np.array(["" if np.isnan(one) else f"{one:.15g}" for one in values], object)


def look_unique(values: Sequence[str] | np.ndarray) -> bool:
    """Whether values repeat too seldom to be classes or categories."""
    return len(set(values)) > max(50, len(values) / 2)


def note_near_twins(names: Iterable[str], kind: str = "classes") -> list[str]:
    """Point out likely slips such as Yes, yes and "yes.". They may be meant, so none is merged."""
    first_spelling: dict[str, str] = {}
    notices = []
    for name in names:
        plain = unicodedata.normalize("NFKC", name).casefold().rstrip(".")
        if (twin := first_spelling.setdefault(plain, name)) != name:
            notices.append(f"'{twin[:80]}' and '{name[:80]}' look alike, but count as two {kind}.")
    return notices[:3]


def note_unlabelled(path: Path, missing: int, total: int) -> str:
    if missing == total:
        raise UserError(f"No row of '{path}' has a label. Check dataset.label.")
    return f"'{path}': leaving out {missing:,} of {total:,} rows, which have no label."


def listed(names: Sequence[str], most: int = 12) -> str:
    """List the first few names on one line, each cut short."""
    shown = [
        name if name.isprintable() and len(name) <= 40 else repr(name[:40]) for name in names[:most]
    ]
    return ", ".join(shown) + ", …" * (len(names) > most)
