"""The `task` group."""

import re
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    BeforeValidator,
    Discriminator,
    Field,
    Tag,
    ValidationError,
    field_validator,
    model_validator,
)
from pydantic_core import ErrorDetails

from gacli.config.schema.section import NonNegative, Positive, Rate, Section, Target
from gacli.config.schema.tags import Layout, Recipe
from gacli.messages import did_you_mean

# A target with this label counts in no loss or metric.
IGNORED_LABEL = -1
MAX_MASK_NUMBER = 2**16 - 1

TrainOn = Literal["assistant", "last", "all"]
# Messages leave out a part of a key that has a bracket.
Metric = Annotated[
    Annotated[Target, Tag("[target]")] | Annotated[str, Tag("[name]")],
    Discriminator(lambda given: "[name]" if isinstance(given, str) else "[target]"),
]
Threshold = Annotated[float, Field(gt=0, lt=1)]
Separator = Annotated[str, Field(min_length=1)]


def _as_class_weights(given: Any) -> Any:
    if given in (None, "balanced"):
        return given
    if not isinstance(given, dict) or not given:
        raise ValueError("Write balanced, or a weight by class name, as in {cat: 2, dog: 0.5}.")
    for name, weight in given.items():
        if type(weight) not in (int, float) or not 0 <= weight < 1e30:
            raise ValueError(f"The weight of '{name}' must be a number of 0 or more.")
    return {str(n).lower() if type(n) is bool else str(n): weight for n, weight in given.items()}


ClassWeights = Annotated[
    Literal["balanced"] | dict[str, float] | None, BeforeValidator(_as_class_weights)
]


class TaskConfig(Section):
    """The keys that every task has, and what commands must know of it without TensorFlow."""

    own_metrics: ClassVar[tuple[str, ...]]
    """The metrics that the task reports beside the loss."""
    whole_set_metrics: ClassVar[tuple[str, ...]] = ()
    """Further metrics that only validation reports, since they need a whole set's outputs."""
    named_metrics: ClassVar[tuple[str, ...]] = ()
    """Further metrics that the task reports when `task.metrics` lists them."""
    has_classes: ClassVar[bool] = False
    """Whether the targets are classes, of which -1 is missing. Among numbers, NaN is."""
    has_reference: ClassVar[bool] = False
    """Whether the loss compares the model with the one that the run began with."""
    scores_tokens: ClassVar[bool] = False
    """Whether the loss is taken from logits over a vocabulary, which it can form in chunks."""
    fine_tuning_rate: ClassVar[float | None] = None
    """Adam's default rate on a trained model, if the task needs another than the usual one."""
    predict_flags: ClassVar[tuple[str, ...]] = ()
    """The flags of `gacli predict` that apply to this task alone."""
    predict_formats: ClassVar[tuple[str, ...]] = ("csv", "tsv", "jsonl", "json", "npy")
    """What `gacli predict` can write. The first is the default."""
    takes_prompt: ClassVar[bool] = False
    """Whether the input of `gacli predict` may be a text in place of a path."""

    name: Recipe[str] = "classification"
    """What is predicted, which decides the default loss and metrics."""
    loss: Recipe[Target | None] = None
    """A Keras loss or a function of `(y_true, y_pred)`, in place of the task's own."""
    loss_scope: Recipe[Literal["auto", "example", "batch"]] = "auto"
    """Whether the loss is a mean over each `example`, or sees the `batch`. `auto` finds out."""
    metrics: Layout[tuple[Metric, ...]] = ()
    """Further metrics: Keras's, functions of `(y_true, y_pred)`, `macro_f1` or `auc`."""

    @property
    def metrics_are_known(self) -> bool:
        """Whether `own_metrics` and `whole_set_metrics` are all that it reports."""
        return not self.metrics

    def check_dataset(self, target: str) -> None:
        """Raise a `ValueError` for a key that does not apply to the dataset `target`."""

    @field_validator("metrics")
    @classmethod
    def _check_names(cls, metrics: tuple[Target | str, ...]) -> tuple[Target | str, ...]:
        known = (*cls.own_metrics, *cls.named_metrics)
        for name in metrics:
            if isinstance(name, str) and name not in (*known, *cls.whole_set_metrics):
                names = f", or one of the names {', '.join(known)}" if known else ""
                raise ValueError(
                    f"This task has no metric '{name}'.{did_you_mean(name, known)} It takes a "
                    f"class or function, as in {{_target_: keras.metrics.Precision}}{names}."
                )
        return metrics


class CrossEntropyConfig(TaskConfig):
    """A task whose own loss is a cross-entropy over named classes."""

    has_classes = True

    class_weights: Recipe[ClassWeights] = None
    """Multiplies each class's cross-entropy: `balanced`, or by class name, as in `{rare: 5}`."""
    label_smoothing: Recipe[Rate] = 0
    """The share of each target that is spread evenly over all classes."""

    @model_validator(mode="after")
    def _needs_own_loss(self) -> Self:
        for key in ("class_weights", "label_smoothing"):
            if self.loss and getattr(self, key):
                raise ValueError(
                    f"task.{key} belongs to the loss that task.loss replaces. Drop one."
                )
        return self


class ClassificationConfig(CrossEntropyConfig):
    own_metrics = ("accuracy",)
    named_metrics = ("macro_f1", "auc")
    predict_flags = ("top",)

    name: Recipe[Literal["classification"]] = "classification"


class MultiLabelConfig(CrossEntropyConfig):
    own_metrics = ("accuracy", "macro_f1", "micro_f1")
    named_metrics = ("auc",)

    name: Recipe[Literal["multi_label"]] = "multi_label"
    threshold: Layout[Threshold] = 0.5
    """The probability from which a label is predicted."""
    separator: Recipe[Separator | None] = None
    """What stands between the labels in a cell. By default the first of `;`, `|` and `,` that
    occurs."""


class RegressionConfig(TaskConfig):
    own_metrics = ("mae",)

    name: Recipe[Literal["regression"]] = "regression"


class OutputConfig(Section):
    """One item of `task.outputs`. The keys after `weight` are those of the output's own task."""

    task: Literal["auto", "classification", "regression", "multi_label"] = "auto"
    weight: Positive = 1
    loss: Target | None = None
    metrics: tuple[Metric, ...] = ()
    class_weights: ClassWeights = None
    label_smoothing: Rate | None = None
    threshold: Threshold | None = None
    separator: Separator | None = None


class MultiOutputConfig(CrossEntropyConfig):
    own_metrics = ()
    named_metrics = ("macro_f1", "auc")
    predict_formats = ("csv", "tsv", "jsonl", "json")

    name: Recipe[Literal["multi_output"]] = "multi_output"
    outputs: Recipe[dict[str, OutputConfig] | None] = None
    """Each target's `task`, `weight` and that task's keys."""

    @property
    def metrics_are_known(self) -> bool:
        return False

    def output(self, name: str) -> OutputConfig:
        return (self.outputs or {}).get(name) or OutputConfig()

    def task_of(self, name: str, task: str) -> TaskConfig:
        """An output's own keys, over those of the keys for all outputs that apply to its task."""
        output, schema = self.output(name), SCHEMAS[task]
        own = {key: value for key, value in output if value not in (None, ())}
        shared = {"class_weights": self.class_weights, "label_smoothing": self.label_smoothing}
        keys = (shared if schema.has_classes else {}) | own
        names = (*schema.own_metrics, *schema.named_metrics)
        metrics = [one for one in self.metrics if isinstance(one, Target) or one in names]
        del keys["task"], keys["weight"]
        return schema.model_validate(keys | {"metrics": (*output.metrics, *metrics)})

    @field_validator("outputs", mode="before")
    @classmethod
    def _check_outputs(cls, given: Any) -> Any:
        """Names the inner key, which a message would otherwise cut off."""
        if not isinstance(given, dict | None):
            raise ValueError("Give keys by target, as in {price: {task: regression, weight: 2}}.")
        for name, keys in (given or {}).items():
            try:
                OutputConfig.model_validate(keys)
            except ValidationError as error:
                raise ValueError(_explain_output(name, error.errors()[0])) from None
        return given and {str(name): keys for name, keys in given.items()}

    @model_validator(mode="after")
    def _keys_of_one_output(self) -> Self:
        if self.loss or self.loss_scope != "auto":
            raise ValueError(
                "Each output has its own loss, whose scope gacli finds. Drop task.loss and "
                "task.loss_scope, and set task.outputs.NAME.loss."
            )
        if isinstance(self.class_weights, dict):
            raise ValueError(
                "task.class_weights can only be balanced here, since each output has its own "
                "classes. Set task.outputs.NAME.class_weights."
            )
        return self


def _explain_output(name: str, detail: ErrorDetails) -> str:
    key = ".".join(
        [
            "task.outputs",
            str(name),
            *map(str, (one for one in detail["loc"] if "[" not in str(one))),
        ]
    )
    if detail["type"] == "model_type" and not detail["loc"]:
        return f"{key} takes keys, as in {{task: regression, weight: 2}}."
    if detail["type"] == "extra_forbidden":
        return f"Unknown key '{key}'. The keys there are {', '.join(OutputConfig.model_fields)}."
    return f"{key}: {detail['msg'].removeprefix('Value error, ').rstrip('.')}."


class LanguageModelConfig(TaskConfig):
    own_metrics: ClassVar[tuple[str, ...]] = ("perplexity",)
    predict_flags = ("max_tokens", "temperature", "top_k", "top_p", "seed")
    predict_formats = ("text", "csv", "tsv", "jsonl", "json")
    takes_prompt = True
    scores_tokens = True

    name: Recipe[Literal["language_model"]] = "language_model"
    train_on: Recipe[TrainOn] = "assistant"
    """The part of a chat that the loss covers: `assistant`, `last` or `all`."""

    def check_dataset(self, target: str) -> None:
        if self.train_on != "assistant" and target != "gacli.data.chat.open_chat":
            raise ValueError("task.train_on applies only to dataset=chat. Remove it.")


class PreferenceConfig(LanguageModelConfig):
    own_metrics = ("reward_margin", "reward_accuracy")
    has_reference = True
    fine_tuning_rate = 1e-6

    name: Recipe[Literal["preference"]] = "preference"  # type: ignore[assignment]
    beta: Recipe[Positive] = 0.1
    """Multiplies the log-ratios into rewards. More keeps the model nearer to its reference."""
    reference: Recipe[Literal["start", "base"]] = "start"
    """Rewards are measured against the model at the `start`, or its `base` without `lora.path`."""


class EmbeddingConfig(TaskConfig):
    own_metrics = ()
    whole_set_metrics = ("recall@1", "recall@10", "mrr")
    predict_flags = ("column",)

    name: Recipe[Literal["embedding"]] = "embedding"
    scale: Recipe[Positive] = 20.0
    """The inverse temperature, which multiplies the cosine similarities."""
    symmetric: Recipe[bool] = False
    """Each positive also picks its anchor, and the two losses are averaged."""
    learn_scale: Recipe[bool] = False
    """Train the scale, starting from `task.scale`."""
    dimensions: Recipe[Annotated[int, Field(ge=2, le=2**24)] | None] = None
    """The size of the vector that a new head gives; by default 128."""

    @model_validator(mode="after")
    def _one_loss(self) -> Self:
        for key in ("scale", "symmetric", "learn_scale"):
            if self.loss and getattr(self, key) != type(self).model_fields[key].default:
                raise ValueError(
                    f"task.{key} belongs to the loss that task.loss replaces. Drop one."
                )
        return self


def _as_mask_value(given: Any) -> int | str:
    is_rgb = isinstance(given, list | tuple) and len(given) == 3
    if is_rgb and all(type(part) is int and 0 <= part <= 255 for part in given):
        return "#" + bytes(given).hex()
    if isinstance(given, str) and re.fullmatch("#[0-9a-fA-F]{6}", given):
        return given.lower()
    if type(given) is int and 0 <= given <= MAX_MASK_NUMBER:
        return given
    raise ValueError(
        f"A mask's value is a number from 0 to {MAX_MASK_NUMBER:,}, or a colour as [128,64,128] "
        "or, in quotes, '#804080'."
    )


MaskValue = Annotated[int | str, BeforeValidator(_as_mask_value)]


class SegmentationConfig(CrossEntropyConfig):
    own_metrics = ("mean_iou", "mean_dice")
    predict_formats = ("png", "npy")

    name: Recipe[Literal["segmentation"]] = "segmentation"
    dice_weight: Recipe[NonNegative] = 1
    """The factor of the Dice loss."""
    cross_entropy_weight: Recipe[NonNegative] = 1
    """The factor of the cross-entropy."""
    ignore_label: Recipe[MaskValue | None] = 255
    """The number or colour of pixels that count in no loss or score, beside -1."""
    classes: Recipe[tuple[str, ...] | dict[str, MaskValue] | None] = None
    """Names in the order of the masks' numbers, or each name with its number or colour."""

    @field_validator("classes", mode="before")
    @classmethod
    def _check_classes(cls, given: Any) -> Any:
        if given is None:
            return None
        if not isinstance(given, list | tuple | dict) or len(given) < 2:
            raise ValueError("Give two or more, as [background,cat] or {background: 0, cat: 255}.")
        names = [str(name) if type(name) is int else name for name in given]
        if not all(isinstance(name, str) and name for name in names):
            raise ValueError("Each class needs a name. For colours, write {road: [128,64,128], …}.")
        values = list(map(_as_mask_value, given.values())) if isinstance(given, dict) else names
        if len(set(map(type, values))) > 1:
            raise ValueError("Give every class a number, or every class a colour.")
        if len(set(values)) < len(values):
            raise ValueError("Give each class a name and a value of its own.")
        return dict(zip(names, values, strict=True)) if isinstance(given, dict) else names

    @model_validator(mode="after")
    def _one_loss(self) -> Self:
        if self.loss and (self.dice_weight, self.cross_entropy_weight) != (1, 1):
            raise ValueError(
                "task.dice_weight and task.cross_entropy_weight belong to the loss that task.loss "
                "replaces. Drop them, or task.loss."
            )
        if not (self.dice_weight or self.cross_entropy_weight):
            raise ValueError(
                "task.dice_weight and task.cross_entropy_weight are both 0. Raise one."
            )
        if (self.class_weights or self.label_smoothing) and not self.cross_entropy_weight:
            raise ValueError(
                "task.class_weights and task.label_smoothing act on the cross-entropy, which "
                "task.cross_entropy_weight=0 turns off. Drop them, or raise it."
            )
        return self


# The schema of each `task.name`. Its code is the module of that name in `gacli.tasks`.
SCHEMAS: dict[str, type[TaskConfig]] = {
    "classification": ClassificationConfig,
    "multi_label": MultiLabelConfig,
    "regression": RegressionConfig,
    "multi_output": MultiOutputConfig,
    "language_model": LanguageModelConfig,
    "preference": PreferenceConfig,
    "embedding": EmbeddingConfig,
    "segmentation": SegmentationConfig,
}
