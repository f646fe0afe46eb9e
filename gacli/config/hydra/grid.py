"""Expands swept overrides into the config of each job."""

import itertools
import math
import random
from collections.abc import Iterator, Sequence
from decimal import Decimal
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, RangeSweep
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf

from gacli.config.compose import freeze
from gacli.config.hydra.loader import Loader
from gacli.config.hydra.overrides import from_shell, key_of, parse
from gacli.config.keys import known_keys
from gacli.config.schema.root import VARIANTS, Config
from gacli.config.schema.sweeps import MAX_JOBS, is_command_key
from gacli.errors import UserError


def sweep_overrides(loader: Loader, master: DictConfig) -> list[Override]:
    """Return the overrides of `hydra.sweeper.params` and of the command line, which wins."""
    lines = [*listed_params(master), *task_overrides(master)]
    parser = OverridesParser.create(config_loader=loader)  # `glob` lists the loader's options
    try:
        overrides = dict(zip(map(key_of, lines), parser.parse_overrides(lines), strict=True))
    except HydraException as error:
        raise UserError(f"Cannot read the sweep: {error}") from error
    for key, override in overrides.items():
        if override.is_sweep_override() and is_command_key(key):
            raise UserError(f"{key} applies to the whole sweep, so it takes one value.")
    return list(overrides.values())


def task_overrides(master: DictConfig, kind: str = "task") -> list[str]:
    lines: Any = OmegaConf.to_container(master.hydra.overrides[kind])
    return lines


def listed_params(master: DictConfig) -> list[str]:
    params = master.hydra.sweeper.get("params") or DictConfig({})
    if not isinstance(params, DictConfig):
        raise UserError("hydra.sweeper.params must map each key to its values, as in `seed: 0,1`.")
    return [
        from_shell(f"{key!s}={'null' if value is None else value}", sweeping=True)
        for key, value in params.items_ex(resolve=False)
    ]


def size_of(override: Override) -> int:
    """Count the values that an override takes, without listing a range."""
    if not override.is_sweep_override():
        return 1
    if override.is_interval_sweep():
        raise UserError(
            f"{override.input_line} has no list of values. Use range(start,stop,step) or a,b,c, "
            "or sample it with `gacli search` and search.sampler=tpe or random."
        )
    sweep = override.value()
    if isinstance(sweep, RangeSweep):
        assert sweep.start is not None and sweep.stop is not None
        try:
            steps = (sweep.stop - sweep.start) / sweep.step
        except ArithmeticError:  # A step of 0, or more values than a float can count.
            steps = math.inf
        if not math.isfinite(steps):
            raise UserError(f"{override.input_line} never ends. Give finite ends and a step.")
        if steps > MAX_JOBS + 1:
            return math.ceil(steps)
    if not (size := len(values_of(override))):
        raise UserError(f"{override.input_line} has no values.")
    return size


def values_of(override: Override) -> list[str]:
    """Return each value of a sweep, in Hydra's grammar."""
    sweep = override.value()
    if isinstance(sweep, RangeSweep) and not isinstance(sweep.range(), range):
        # Hydra adds binary fractions, so that range(0.1,0.4,0.1) gives 0.30000000000000004.
        start, stop, step = (Decimal(repr(end)) for end in (sweep.start, sweep.stop, sweep.step))
        values = [repr(float(start + n * step)) for n in range(math.ceil((stop - start) / step))]
        return random.sample(values, len(values)) if sweep.shuffle else values
    return list(override.sweep_string_iterator())


def count_jobs(overrides: Sequence[Override]) -> int:
    count = math.prod(map(size_of, overrides))
    if count > MAX_JOBS:
        raise UserError(
            f"This sweep has {count:,} jobs, and the limit is {MAX_JOBS:,}. Sweep fewer values, or "
            "sample them with `gacli search`."
        )
    return count


def combinations(overrides: Sequence[Override]) -> Iterator[list[str]]:
    """Return each job's overrides. The last key varies fastest, as in Hydra."""
    count_jobs(overrides)
    lines = [
        [f"{override.get_key_element()}={value}" for value in values_of(override)]
        if override.is_sweep_override()
        else [str(override.input_line)]
        for override in overrides
    ]
    return map(list, itertools.product(*lines))


class JobComposer:
    """Composes once per choice of options. Setting plain values in the result is 20 × faster."""

    def __init__(self, loader: Loader, master: DictConfig) -> None:
        self._loader = loader
        self._shared = task_overrides(master, "hydra")
        self._composed: dict[tuple[str, ...], DictConfig] = {}

    def compose(self, lines: Sequence[str]) -> Config:
        plain = [line for line in lines if _is_plain(line)]
        if any(parse(line).is_delete() or "={" in line for line in lines):
            plain = []
        shape = tuple(key_of(line) if line in plain else line for line in lines)
        if shape not in self._composed:
            self._composed[shape] = self._loader.compose([*self._shared, *lines])
        composed = self._composed[shape]
        for line in plain:
            OmegaConf.update(composed, key_of(line), parse(line).value(), merge=False)
        return freeze(composed)


def _is_plain(line: str) -> bool:
    key = key_of(line)
    is_scalar = isinstance(parse(line).value(), int | float | str | None)
    group, _, name = key.partition(".")
    chooses_schema = key.endswith("_target_") or (group in VARIANTS and name == VARIANTS[group].key)
    # An interpolation decides which keys of the user's own are in use.
    return is_scalar and key in known_keys() and not chooses_schema and "${" not in line
