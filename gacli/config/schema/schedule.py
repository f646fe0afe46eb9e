"""The `schedule` group."""

import math
from fractions import Fraction
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from gacli.config.schema.models import one_or_many
from gacli.config.schema.section import Count, NonNegative, Rate, Section, Whole
from gacli.config.schema.tags import Needs, Recipe

FALL_TO_THE_END = ("cosine", "linear", "warmup_stable_decay")
CUT = ("step", "plateau")


class ScheduleConfig(Section):
    name: Recipe[
        Literal["constant", "cosine", "linear", "warmup_stable_decay", "step", "plateau"]
    ] = "constant"
    """The rate's course: `constant`, `cosine`, `linear`, `warmup_stable_decay`, `step` or
    `plateau`."""
    warmup_steps: Recipe[Whole] = 0
    """Steps over which the rate first rises from 0."""
    warmup_ratio: Recipe[Rate] = 0
    """The warm-up as a share of the run's steps, rounded up."""
    final_ratio: Annotated[Recipe[Rate], Needs("name", *FALL_TO_THE_END, *CUT)] = 0
    """The rate at the end of the run, or the floor of the cuts, as a share of the top rate."""
    decay_ratio: Annotated[
        Recipe[Annotated[float, Field(gt=0, le=1)]], Needs("name", "warmup_stable_decay")
    ] = 0.2
    """`warmup_stable_decay` falls linearly over this last share of the run's steps, rounded up."""
    factor: Annotated[Recipe[Annotated[float, Field(gt=0, lt=1)]], Needs("name", *CUT)] = 0.1
    """What each cut of `step` or `plateau` multiplies the rate by."""
    every_steps: Annotated[Recipe[Count | None], Needs("name", "step")] = None
    """Steps between the cuts of `step`. By default it cuts at 50% and 75% of the run."""
    every_epochs: Annotated[Recipe[Count | None], Needs("name", "step")] = None
    """Epochs between the cuts of `step`."""
    after_epochs: Annotated[
        Recipe[Annotated[tuple[Count, ...], BeforeValidator(one_or_many)]], Needs("name", "step")
    ] = ()
    """The epochs after which `step` cuts, as in `[30,60,80]`."""
    patience: Annotated[Recipe[Count], Needs("name", "plateau")] = 2
    """`plateau` cuts after this many validations in a row without a better `validation.metric`."""
    min_delta: Annotated[Recipe[NonNegative], Needs("name", "plateau")] = 1e-4
    """The least change that `plateau` counts as an improvement."""

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        for keys in ("warmup_steps warmup_ratio", "every_steps every_epochs after_epochs"):
            if len(given := [f"schedule.{key}" for key in keys.split() if getattr(self, key)]) > 1:
                raise ValueError(
                    f"{' and '.join(given)} set the same thing. Keep one, and put the other back "
                    "to its default."
                )
        if list(self.after_epochs) != sorted(set(self.after_epochs)):
            raise ValueError("schedule.after_epochs must rise. Name each epoch once, in order.")
        return self

    @property
    def sets_rate(self) -> bool:
        return self.name != "constant" or bool(self.warmup_steps or self.warmup_ratio)

    @property
    def depends_on_length(self) -> bool:
        """Whether a longer run has other rates at the same steps."""
        has_own_cuts = self.every_steps or self.every_epochs or self.after_epochs
        cuts_by_share = self.name == "step" and not has_own_cuts
        return self.name in FALL_TO_THE_END or cuts_by_share or bool(self.warmup_ratio)


def share_of(steps: int, ratio: float) -> int:
    """Rounded up. As floats, 0.07 × 100 would round up to 8."""
    return math.ceil(Fraction(str(ratio)) * steps)
