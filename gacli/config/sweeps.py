"""The keys of `gacli train -m` and `gacli search`."""

from typing import Annotated, Literal

from pydantic import Field

from gacli.config.section import Count, Section

MAX_JOBS = 10_000


class SweepConfig(Section):
    parallel: Count = 1
    """Jobs that run at once. They share out the CPU threads and the GPUs."""
    fail_fast: bool = False
    """Stop at the first job that fails."""
    metric: str | None = None
    """The metric that ranks the jobs; by default `validation.metric`."""
    direction: Literal["auto", "min", "max"] = "auto"
    """Which way is better; `auto` infers it from the metric."""


class SearchConfig(Section):
    sampler: Literal["tpe", "random", "grid"] = "tpe"
    """How the next trial's values are chosen."""
    trials: Annotated[int, Field(ge=1, le=MAX_JOBS)] | None = None
    """The budget of trials: by default 20, or the whole of a grid."""
    metric: str | None = None
    """The metric to optimise; by default `validation.metric`."""
    direction: Literal["auto", "min", "max"] = "auto"
    """Which way is better; `auto` infers it from the metric."""
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    """Seeds the sampler. The trials themselves train with `seed`."""
    prune: bool = True
    """Stop poor trials early, by asynchronous successive halving."""
    min_validations: Count = 1
    """Validations that every trial gets before it can be stopped."""
    reduction_factor: Annotated[int, Field(ge=2)] = 3
    """One trial in this many passes each rung, and goes on for this many times as long."""
