"""The `optimizer` group. Keys carry Keras's names and, but for the rate, its defaults."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Field, model_validator

from gacli.config.schema.models import one_or_many
from gacli.config.schema.section import Count, NonNegative, Positive, Rate, Section, Target
from gacli.config.schema.tags import Needs, Recipe

Fraction = Annotated[float, Field(ge=0, le=1)]
Patterns = Annotated[tuple[str, ...], BeforeValidator(one_or_many)]

REFUSED_KEYS = {
    "gradient_accumulation_steps": "gacli accumulates by itself. Set accum_steps instead.",
    "loss_scale_factor": "gacli scales the loss by itself under precision=mixed_float16.",
}


class WeightGroup(Section):
    match: Recipe[Annotated[Patterns, Field(min_length=1)]]
    learning_rate_scale: Recipe[NonNegative] = 1.0
    weight_decay: Recipe[NonNegative | None] = None

    @model_validator(mode="before")
    @classmethod
    def _require_a_pattern_and_a_rate(cls, keys: Any) -> Any:
        given = set(keys) if isinstance(keys, dict) else set()
        if not {"match"} < given <= cls.model_fields.keys():
            raise ValueError(
                "A group has `match`, and `learning_rate_scale` or `weight_decay` or both, as in "
                "[{match:head,learning_rate_scale:10}]."
            )
        return keys


class OptimizerConfig(Target):
    """A Keras optimizer: `locate()(**arguments)` builds it."""

    no_decay: Recipe[Patterns] = ()
    """Patterns for the weights that do not decay, as in `[bias,gamma,beta]`."""
    groups: Recipe[tuple[WeightGroup, ...]] = ()
    """A list of `{match, learning_rate_scale, weight_decay}`."""

    @property
    def arguments(self) -> dict[str, Any]:
        return self.model_dump(exclude={"target", "no_decay", "groups"})

    @model_validator(mode="before")
    @classmethod
    def _refuse_accumulation_and_loss_scaling(cls, keys: Any) -> Any:
        for key, remedy in REFUSED_KEYS.items():
            if isinstance(keys, dict) and keys.get(key) is not None:
                raise ValueError(f"optimizer.{key} cannot be set: {remedy}")
        return keys


class KerasOptimizer(OptimizerConfig):
    model_config = ConfigDict(extra="forbid")

    scratch_rate: ClassVar[float] = 0.001
    """Keras's default rate, which suits weights that start at random."""
    fine_tuning_factor: ClassVar[float] = 1
    """Multiplies Adam's rates for fine-tuning."""

    learning_rate: Recipe[NonNegative | Literal["auto"]] = "auto"
    """The rate at the top of the schedule. `auto` chooses by the job."""
    weight_decay: Recipe[NonNegative | None] = None
    """Decoupled weight decay."""
    no_decay: Annotated[Recipe[Patterns], Needs("weight_decay", 0.01, unless="groups")] = ()
    """Patterns for the weights that do not decay, as in `[bias,gamma,beta]`."""
    clipnorm: Recipe[Positive | None] = None
    """Clip each weight's gradient to this norm."""
    clipvalue: Recipe[Positive | None] = None
    """Clip each element of the gradient to this size."""
    global_clipnorm: Recipe[Positive | None] = None
    """Clip the step's whole gradient to this norm."""
    use_ema: Recipe[bool] = False
    """Validate and save a moving average of the weights."""
    ema_momentum: Annotated[Recipe[Fraction], Needs("use_ema", True)] = 0.99
    """The share of the average that each step keeps."""
    ema_overwrite_frequency: Recipe[Count | None] = None
    """Steps between overwrites of the weights by their average."""

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        clips = [key for key in ("clipnorm", "clipvalue", "global_clipnorm") if getattr(self, key)]
        if len(clips) > 1:
            named = " and ".join(f"optimizer.{key}" for key in clips)
            raise ValueError(f"{named} are set, but Keras clips in one way only. Keep one.")
        if self.ema_overwrite_frequency and not self.use_ema:
            raise ValueError("optimizer.ema_overwrite_frequency needs optimizer.use_ema=true.")
        return self


class Adam(KerasOptimizer):
    beta_1: Recipe[Rate] = 0.9
    """Decay of the first moment."""
    beta_2: Recipe[Rate] = 0.999
    """Decay of the second moment."""
    epsilon: Recipe[Positive] = 1e-7
    """Keeps the denominator above zero."""
    amsgrad: Recipe[bool] = False
    """Divide by the largest second moment so far."""


class AdamW(Adam):
    weight_decay: Recipe[NonNegative] = 0.004
    """Decoupled weight decay."""


class SGD(KerasOptimizer):
    scratch_rate = 0.01
    fine_tuning_factor = 50  # Its step is not normalised, and most gradients are far below 1.

    momentum: Recipe[Fraction] = 0.0
    """The share of the velocity that each step keeps."""
    nesterov: Annotated[Recipe[bool], Needs("momentum", 0.9)] = False
    """Use Nesterov momentum."""


class RMSprop(KerasOptimizer):
    rho: Recipe[Fraction] = 0.9
    """Decay of the mean squared gradient."""
    momentum: Recipe[Fraction] = 0.0
    """The share of the velocity that each step keeps."""
    epsilon: Recipe[Positive] = 1e-7
    """Keeps the denominator above zero."""
    centered: Recipe[bool] = False
    """Divide by the gradient's variance, not its second moment."""


class Lion(KerasOptimizer):
    fine_tuning_factor = 0.2  # Every weight moves by the whole rate.

    beta_1: Recipe[Annotated[float, Field(gt=0, le=1)]] = 0.9
    """The momentum's share in the update."""
    beta_2: Recipe[Fraction] = 0.99
    """Decay of the momentum."""


class Adafactor(KerasOptimizer):
    fine_tuning_factor = 50  # Its step is relative to the weights' size, which is about 0.02.

    beta_2_decay: Recipe[Annotated[float, Field(le=0)]] = -0.8
    """The exponent of the second moment's decay."""
    epsilon_1: Recipe[NonNegative] = 1e-30
    """Keeps the denominator above zero."""
    epsilon_2: Recipe[NonNegative] = 1e-3
    """A floor on the weights' scale."""
    clip_threshold: Recipe[Positive] = 1.0
    """The largest root mean square of an update."""
    relative_step: Recipe[bool] = True
    """Cap the rate at 1/√step."""


# The schema of each built-in `_target_`.
SCHEMAS: dict[str, type[OptimizerConfig]] = {
    f"keras.optimizers.{schema.__name__}": schema
    for schema in (Adam, SGD, AdamW, RMSprop, Lion, Adafactor)
}
