"""Decide which examples train, which validate and which are kept for the test."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Generic, TypedDict, TypeVar

import numpy as np

from gacli.config.schema.datasets.base import DatasetConfig
from gacli.config.schema.datasets.records import RecordFileConfig
from gacli.data.base import Request, Split
from gacli.data.partition import choose_folds, choose_held_out
from gacli.data.splits import digest
from gacli.errors import UserError
from gacli.messages import counted

DEFAULT_FRACTION = 0.1
# What a set may call its own splits, in order of preference.
TRAIN_NAMES = ("train", "training")
VALIDATION_NAMES = ("validation", "valid", "val", "dev", "test")

Store = TypeVar("Store")
Result = TypeVar("Result")


@dataclass(frozen=True)
class Part(Generic[Store]):
    """Some of the examples in a store, such as a table or a list of files."""

    store: Store
    indices: np.ndarray
    fingerprint: str

    def select(self, positions: np.ndarray) -> "Part[Store]":
        return Part(self.store, self.indices[positions], digest(self.fingerprint, positions))


def whole(store: Store, size: int, fingerprint: str) -> Part[Store]:
    return Part(store, np.arange(size), fingerprint)


class Splits(TypedDict):
    train: Split
    validation: Split | None
    test: Split | None


@dataclass(frozen=True)
class Holdout(Generic[Store]):
    train: Part[Store]
    validation: Part[Store] | None
    test: Part[Store] | None = None
    notices: tuple[str, ...] = ()

    def map(self, function: Callable[[Part[Store]], Part[Result]]) -> "Holdout[Result]":
        return Holdout(*self._apply(function), self.notices)

    def splits(
        self,
        as_split: Callable[[Part[Store]], Split],
        name: Callable[[Store, int], str] | None = None,
    ) -> Splits:
        """The splits of a `Data`. `name` says which example of a store an index is."""

        def with_origins(part: Part[Store]) -> Split:
            split = as_split(part)
            if split.size != len(part.indices):  # Long texts become several examples.
                return split
            name_of = (lambda index: name(part.store, int(part.indices[index]))) if name else None
            return replace(split, positions=part.indices, name_of=name_of)

        train, validation, test = self._apply(with_origins)
        return Splits(train=train, validation=validation, test=test)

    def _apply(
        self, function: Callable[[Part[Store]], Result]
    ) -> tuple[Result, Result | None, Result | None]:
        train = function(self.train)
        validation, test = (
            None if part is None else train if part is self.train else function(part)
            for part in (self.validation, self.test)
        )
        return train, validation, test


def hold_out(
    train: Part[Store],
    validation: Part[Store] | None,
    config: DatasetConfig,
    request: Request,
    labels: Callable[[], np.ndarray],
    default_fraction: float = DEFAULT_FRACTION,
    *,
    test: Part[Store] | None = None,
    groups: Callable[[], np.ndarray] | None = None,
) -> Holdout[Store]:
    """Apply the keys of the splits. `labels` and `groups` are called only to divide `train`."""
    if request.saved and request.saved.fingerprint != train.fingerprint:
        # New data under evaluation, none of which trained. A second file is still the run's own.
        if validation and isinstance(config, RecordFileConfig):
            notice = "Scoring dataset.path, and not dataset.validation_path."
            return Holdout(train, train, test, (notice,))
        return Holdout(train, validation or train, test)
    fraction = config.validation_fraction
    if fraction is None and not validation:
        fraction = default_fraction
    own = validation if fraction is None else None
    if not (fraction or config.test_fraction or config.fold is not None):
        return Holdout(train, own, test)

    size = len(train.indices)
    seed = request.seed if config.split_seed is None else config.split_seed
    pool = _Pool(train, request.targets.strata(labels, size), groups() if groups else None, seed)
    notices = []
    # The test split comes first, so that it is the same under every fold and fraction.
    if config.test_fraction:
        test = pool.take(pool.share(config.test_fraction, "test_fraction"))
        notices.append(f"Keeping {pool.last_taken} for the test.")
    instead = ", in place of the data's own split." if validation else "."
    if config.fold is not None:
        own = pool.take(pool.fold(config.fold, config.fold_count))
        of_folds = f"fold {config.fold} of 0 to {config.fold_count - 1}"
        notices.append(f"Holding out {pool.last_taken} for validation, as {of_folds}{instead}")
    elif fraction:
        key = None if config.validation_fraction is None else "validation_fraction"
        # Both fractions are shares of the whole.
        held = pool.share(fraction / (1 - (config.test_fraction or 0)), key)
        if held.any():
            own = pool.take(held)
            notices.append(f"Holding out {pool.last_taken} for validation{instead}")
        else:
            notices.append("There are too few examples to hold any out.")
    if lost := len(np.unique(pool.strata)) - len(np.unique(pool.strata[pool.left])):
        request.warn(
            f"The split leaves {counted(lost, 'class')} with no example to train on. Add examples "
            "of the rarest classes, or try another dataset.split_seed."
        )
    rest = train if len(pool.left) == size else train.select(pool.left)
    return Holdout(rest, own, test, tuple(notices))


class _Pool(Generic[Store]):
    """The examples that splits are taken from. Masks are over those that are `left`."""

    def __init__(
        self, part: Part[Store], strata: np.ndarray, groups: np.ndarray | None, seed: int
    ) -> None:
        self._part, self._groups, self._seed = part, groups, seed
        self.strata = np.unique(strata, return_inverse=True)[1]
        self.left = np.arange(len(strata))
        self.last_taken = ""

    def share(self, fraction: float, key: str | None) -> np.ndarray:
        """Without a `key` that asked for it, the share may be empty."""
        groups = self._groups_at(self.left)
        held = choose_held_out(self.strata[self.left], fraction, self._seed, groups)
        if key and not held.any():
            reason = "each class must keep one for training"
            raise UserError(
                f"dataset.{key} can hold out none of the {len(held):,} examples, because "
                f"{reason if groups is None else 'they are one group'}. Add data, or set it to 0."
            )
        return held

    def fold(self, fold: int, folds: int) -> np.ndarray:
        groups = self._groups_at(self.left)
        units = len(self.left if groups is None else np.unique(groups))
        if units < folds:
            unit = counted(units, "example" if groups is None else "group")
            raise UserError(f"{unit} cannot fill {folds:,} folds. Lower dataset.folds.")
        return choose_folds(self.strata[self.left], folds, self._seed, groups) == fold

    def take(self, held: np.ndarray) -> Part[Store]:
        taken, self.left = self.left[held], self.left[~held]
        self.last_taken = f"{len(taken):,} of {len(self.strata):,} examples"
        if (groups := self._groups_at(taken)) is not None:
            self.last_taken += f" ({counted(len(np.unique(groups)), 'group')})"
        return self._part.select(taken)

    def _groups_at(self, positions: np.ndarray) -> np.ndarray | None:
        return None if self._groups is None else self._groups[positions]
