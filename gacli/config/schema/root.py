"""The root of the typed config."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import ByteSize, SerializeAsAny, ValidationInfo, field_validator, model_validator

from gacli.config.credentials import refuse_credentials
from gacli.config.schema import datasets, models, optimizers, tasks
from gacli.config.schema.datasets.base import DatasetConfig
from gacli.config.schema.lora import LoraConfig
from gacli.config.schema.models import ModelConfig, OwnModelConfig
from gacli.config.schema.optimizers import OptimizerConfig
from gacli.config.schema.schedule import ScheduleConfig
from gacli.config.schema.section import (
    Count,
    Examples,
    NonNegative,
    Positive,
    Section,
    Seed,
    Target,
    Whole,
)
from gacli.config.schema.strategy import StrategyConfig
from gacli.config.schema.sweeps import SearchConfig, SweepConfig
from gacli.config.schema.tags import Layout, Needs, Recipe, Tag
from gacli.config.schema.tasks import TaskConfig
from gacli.config.schema.tracker import TrackerConfig
from gacli.messages import did_you_mean

DEFAULT_EPOCHS = 10

Precision = Literal["float32", "mixed_float16", "mixed_bfloat16"]


class AccumulationConfig(Section):
    name: Layout[Literal["model", "optimizer", "none"]] = "model"
    """Which wrapper callbacks see: `model`, `optimizer` or `none`. The step is the same."""


class BatchNormConfig(Section):
    mode: Recipe[Literal["batch", "keep", "ghost", "freeze"]] = "batch"
    """What batch norm normalises by: `batch`, `ghost`, `freeze` or `keep`."""
    group_size: Annotated[Recipe[Examples], Needs("mode", "ghost")] = 16
    """Consecutive examples per ghost group."""


class AdaptiveClippingConfig(Section):
    enabled: Recipe[bool] = False
    """Clip each unit's gradient relative to the norm of its weights."""
    clip_factor: Annotated[Recipe[Positive], Needs("enabled", True)] = 0.01
    """The largest ratio of a unit's gradient norm to its weight norm."""
    eps: Annotated[Recipe[Positive], Needs("enabled", True)] = 1e-3
    """A floor on the weight norm, so that weights at zero can move."""


class CheckpointConfig(Section):
    every_steps: Annotated[Layout[Count | None], Tag.SAME_ON_ALL_WORKERS] = None
    """Steps between checkpoints. When set, it replaces the timer."""
    every_seconds: Layout[Positive] = 60
    """Seconds between checkpoints; stretched when a write takes over 1% of that."""
    keep: Layout[Count] = 3
    """How many of the newest checkpoints stay on disk."""


class ValidationConfig(Section):
    every_steps: Recipe[Count | None] = None
    """Steps between validations. By default, validation ends each epoch."""
    metric: Recipe[str] = "val_loss"
    """The metric that chooses `best.keras` and drives early stopping."""
    direction: Recipe[Literal["auto", "min", "max"]] = "auto"
    """Whether `min` or `max` is better; `auto` infers it from the metric."""
    patience: Recipe[Count | None] = None
    """Stop early after this many validations in a row without improvement."""
    min_delta: Annotated[Recipe[NonNegative], Needs("patience", 3)] = 0
    """The least change that early stopping counts as an improvement."""


class ProfileConfig(Section):
    steps: Annotated[Layout[tuple[Count, Count] | None], Tag.SAME_ON_ALL_WORKERS] = None
    """The first and last step of a TensorFlow profiler trace."""

    @field_validator("steps")
    @classmethod
    def _require_order(cls, steps: tuple[int, int] | None) -> tuple[int, int] | None:
        if steps and steps[0] > steps[1]:
            raise ValueError("The first step comes after the last. Swap them.")
        return steps


class VerifyConfig(Section):
    steps: Layout[Count] = 8
    """Steps that `gacli verify` trains in each layout."""


class CustomModelConfig(OwnModelConfig, Target):
    """A user's own `model._target_`."""


@dataclass(frozen=True)
class Variants:
    """A section whose schema depends on the value of one of its keys."""

    key: str
    schemas: Mapping[str, type[Section]]
    custom: type[Section] | None = None
    """The schema for any other value. Without one, other values are refused."""
    default: str | None = None

    def schema_of(self, keys: Mapping[Any, Any]) -> type[Section] | None:
        return self.schemas.get(str(keys.get(self.key, self.default)), self.custom)

    @property
    def every_schema(self) -> list[type[Section]]:
        return list(dict.fromkeys(filter(None, [*self.schemas.values(), self.custom])))


VARIANTS = {
    "dataset": Variants("_target_", datasets.SCHEMAS, datasets.CustomDatasetConfig),
    "model": Variants("_target_", models.SCHEMAS, CustomModelConfig),
    "task": Variants("name", tasks.SCHEMAS, default="classification"),
    "optimizer": Variants("_target_", optimizers.SCHEMAS, OptimizerConfig),
}


class Config(Section):
    dataset: SerializeAsAny[DatasetConfig]
    model: SerializeAsAny[ModelConfig]
    task: SerializeAsAny[TaskConfig] = tasks.SCHEMAS["classification"](name="classification")
    optimizer: SerializeAsAny[OptimizerConfig]
    schedule: ScheduleConfig = ScheduleConfig()
    accumulation: Annotated[AccumulationConfig, Tag.AFFECTS_MEMORY] = AccumulationConfig()
    strategy: Annotated[StrategyConfig, Tag.AFFECTS_MEMORY, Tag.PER_HOST] = StrategyConfig()

    global_batch_size: Recipe[Examples | None] = 256
    """Examples per step. `null` is replicas × `accum_steps` × `micro_batch_size`."""
    accum_steps: Annotated[Layout[Count | Literal["auto"] | None], Tag.AFFECTS_MEMORY] = None
    """Micro-batches per replica per step; 1 unless set or derived. `auto` finds one that fits."""
    micro_batch_size: Annotated[Layout[Count | None], Tag.AFFECTS_MEMORY] = None
    """The most examples that a replica holds at once."""
    micro_batch_tokens: Annotated[
        Layout[Count | None], Tag.AFFECTS_MEMORY, Tag.SAME_ON_ALL_WORKERS
    ] = None
    """For text: the most tokens that a replica holds at once, with any padding."""
    trim_padding: Annotated[
        Layout[bool | Literal["auto"]], Tag.AFFECTS_MEMORY, Tag.SAME_ON_ALL_WORKERS
    ] = "auto"
    """Sort each step's texts and cut off their padding."""
    share_prefixes: Layout[bool | Literal["auto"]] = "auto"
    """Compute once the tokens that a micro-batch's texts start with. `auto` does so if it pays."""
    loss_chunk_tokens: Annotated[Layout[Count | Literal["auto"] | None], Tag.AFFECTS_MEMORY] = (
        "auto"
    )
    """The most tokens whose logits a language model's loss holds at once; `null` for all."""
    epochs: Recipe[Count | None] = None
    """Passes over the data; 10 unless this or `max_steps` is set."""
    max_steps: Recipe[Count | None] = None
    """Training ends at this step, or after `epochs` if that comes first."""
    seed: Recipe[Seed] = 0
    """Decides the starting weights, the order of examples and every random draw."""
    deterministic: Layout[bool] = False
    """Use only kernels that repeat bit for bit on one layout."""
    precision: Recipe[Precision | Literal["auto"]] = "float32"
    """The compute type: `float32`, `mixed_float16`, `mixed_bfloat16` or `auto`."""
    tf32: Layout[bool] = True
    """Let GPUs from Ampere on round float32 products' inputs to 11 bits, for speed."""
    jit: Annotated[Layout[bool | Literal["auto"]], Tag.AFFECTS_MEMORY] = "auto"
    """Compile with XLA."""
    recompute: Annotated[Layout[bool | Literal["auto"]], Tag.AFFECTS_MEMORY] = "auto"
    """Run repeated blocks again in the backward pass, to save memory. `auto` does so if
    `accum_steps=auto` or the activation store needs it."""
    stream_weights: Annotated[
        Layout[bool | Literal["auto"]], Tag.AFFECTS_MEMORY, Tag.SAME_ON_ALL_WORKERS
    ] = "auto"
    """Leave LoRA's frozen weights in their files, and read a block at a time. `auto` does so if
    they do not fit."""
    activation_store: Annotated[
        Layout[Literal["auto", "device", "host", "disk"]], Tag.AFFECTS_MEMORY, Tag.PER_HOST
    ] = "auto"
    """Where activations wait between stages: `device`, `host`, `disk` or `auto`."""
    activation_dir: Annotated[Layout[Path | None], Tag.PER_HOST] = None
    """The folder for `activation_store=disk`; by default `$TMPDIR`, else `/var/tmp`."""
    fast_layers: Layout[bool] = True
    """Run stock layers in faster forms."""
    allow_drift: Layout[bool] = False
    """Split the batch even if a layer or loss then ties the weights to the layout."""

    lora: LoraConfig = LoraConfig()
    batch_norm: BatchNormConfig = BatchNormConfig()
    adaptive_clipping: AdaptiveClippingConfig = AdaptiveClippingConfig()
    validation: ValidationConfig = ValidationConfig()
    callbacks: Recipe[tuple[Target, ...]] = ()
    """Keras callbacks, each a `_target_` with its arguments."""

    checkpoint: CheckpointConfig = CheckpointConfig()
    max_restarts: Annotated[Layout[Whole], Tag.PER_HOST] = 0
    """Restarts from the last checkpoint after the training process crashes or is killed."""
    memory_limit: Annotated[Layout[ByteSize | None], Tag.AFFECTS_MEMORY, Tag.PER_HOST] = None
    """A cap on TensorFlow's allocator, such as `500MB`."""
    run_dir: Layout[Path | None] = None
    """The run's folder, or with `-m` the sweep's. By default a new one under `outputs/`."""
    resume: Layout[Literal["never", "auto"]] = "never"
    """`auto` continues the run in `run_dir` if there is one; `never` does not."""
    log_every_steps: Layout[Count] = 1
    """Steps between records in `metrics.jsonl` and TensorBoard."""
    noise_scale: Annotated[Layout[bool], Tag.SAME_ON_ALL_WORKERS] = False
    """Estimate the gradient noise scale."""
    tracker: TrackerConfig = TrackerConfig()
    profile: ProfileConfig = ProfileConfig()
    verify: VerifyConfig = VerifyConfig()
    sweep: SweepConfig = SweepConfig()
    search: SearchConfig = SearchConfig()
    import_dir: Layout[Path | None] = None
    """The folder that your own `_target_`s are imported from; by default the working folder."""

    @field_validator(*VARIANTS, mode="before")
    @classmethod
    def _choose_schema(cls, keys: Any, info: ValidationInfo) -> Any:
        if not isinstance(keys, dict):
            return keys
        variants = VARIANTS[str(info.field_name)]
        if variants.default:
            keys = {variants.key: variants.default} | keys
        if schema := variants.schema_of(keys):
            return schema.model_validate(keys, context=info.context)
        value = str(keys[variants.key])
        raise ValueError(
            f"{info.field_name}.{variants.key}={value}: It must be one of "
            f"{', '.join(variants.schemas)}.{did_you_mean(value, variants.schemas)}"
        )

    @field_validator("memory_limit")
    @classmethod
    def _require_a_unit(cls, limit: ByteSize | None) -> ByteSize | None:
        if limit is not None and limit < 10**6:
            raise ValueError("That is less than a megabyte. Give a unit, as in 500MB or 8GiB.")
        return limit

    @model_validator(mode="after")
    def _task_suits_the_dataset(self) -> Self:
        self.task.check_dataset(self.dataset.target)
        return self

    @model_validator(mode="after")
    def _chunks_need_a_language_model(self) -> Self:
        if isinstance(self.loss_chunk_tokens, int) and not self.task.scores_tokens:
            suited = (name for name, task in tasks.SCHEMAS.items() if task.scores_tokens)
            raise ValueError(
                f"loss_chunk_tokens applies only to task={' and task='.join(suited)}. Remove it."
            )
        return self

    @model_validator(mode="after")
    def _a_stored_reference_needs_fixed_examples(self) -> Self:
        if self.task.has_reference and self.dataset.augment.function and not self.lora.is_on:
            raise ValueError(
                "dataset.augment.function changes the pairs, but without LoRA "
                f"task={self.task.name} scores them with its reference only once. Remove it, or "
                "set lora.rank."
            )
        return self

    def check_files(self) -> None:
        refuse_credentials(self)
        for _, value in self:
            if isinstance(value, Section):
                value.check_files()

    @property
    def examples_per_group(self) -> int:
        """How many consecutive examples must stay together in one micro-batch."""
        return self.batch_norm.group_size if self.batch_norm.mode == "ghost" else 1

    def total_steps(self, steps_per_epoch: int) -> int:
        if self.epochs is None:
            return self.max_steps or DEFAULT_EPOCHS * steps_per_epoch
        by_epochs = self.epochs * steps_per_epoch
        return min(by_epochs, self.max_steps or by_epochs)
