"""The keys of `gacli train -m` and `gacli search`."""

from typing import Annotated, Literal

from pydantic import Field

from gacli.config.schema.section import Count, Section, Seed
from gacli.config.schema.tags import Layout

MAX_JOBS = 10_000
SEARCH_SWEEPER = "gacli_search"


def is_command_key(key: str) -> bool:
    """Whether a key says where and how a command runs its jobs, and so is not part of a job."""
    return key.partition(".")[0] in ("run_dir", "resume", "sweep", "search")


class SweepConfig(Section):
    parallel: Layout[Annotated[int, Field(ge=1, le=MAX_JOBS)] | None] = None
    """Jobs that run at once, sharing the cores and GPUs. By default 1; a sweep on Slurm, 256."""
    fail_fast: Layout[bool] = False
    """Stop at the first job that fails."""
    metric: Layout[str | None] = None
    """The metric that ranks the jobs; by default `validation.metric`."""
    direction: Layout[Literal["auto", "min", "max"]] = "auto"
    """Whether `min` or `max` is better; `auto` infers it from the metric."""


class SearchConfig(Section):
    sampler: Layout[Literal["tpe", "random", "grid"]] = "tpe"
    """The sampler: `tpe`, `random` or `grid`."""
    trials: Layout[Annotated[int, Field(ge=1, le=MAX_JOBS)] | None] = None
    """The budget of trials: by default 20, or the whole of a grid."""
    metric: Layout[str | None] = None
    """The metric to optimise; by default `validation.metric`."""
    direction: Layout[Literal["auto", "min", "max"]] = "auto"
    """Whether `min` or `max` is better; `auto` infers it from the metric."""
    seed: Layout[Seed] = 0
    """Seeds the sampler. The trials themselves train with `seed`."""
    prune: Layout[bool] = True
    """Stop poor trials early."""
    min_validations: Layout[Count] = 1
    """Validations that every trial gets before it can be stopped."""
    reduction_factor: Layout[Annotated[int, Field(ge=2)]] = 3
    """One trial in this many passes each rung, and goes on for this many times as long."""
