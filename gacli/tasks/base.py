"""The `Task`: its targets, its loss and metrics, and the meaning of the model's outputs."""

import abc
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar, NamedTuple, Protocol

import keras
import numpy as np
import tensorflow as tf

from gacli.config.schema.tasks import IGNORED_LABEL, TaskConfig
from gacli.data.base import Data, DataInfo, Split
from gacli.data.codec import Codec, Notify
from gacli.data.splits import target_chunks
from gacli.data.targets import TargetCodec
from gacli.models.each_input import EachInput
from gacli.models.lora import Lora
from gacli.models.outputs import OutputSpec
from gacli.models.pretrained import Family
from gacli.models.spec import InputSpec, Problem
from gacli.runs.evaluation import ClassFigures
from gacli.runs.overlays import Overlays
from gacli.runs.predictions import Columns, PredictRequest
from gacli.tasks.head import Head
from gacli.tasks.named_targets import short_name

# Pictures what a trained model makes of a few examples, for the report.
DrawOverlays = Callable[[keras.Model, Data], Overlays | None]
Decoded = Mapping[str, np.ndarray]
# Takes the targets and the outputs of every example in a set.
WholeSetScorer = Callable[[Any, Any], dict[str, float]]
# Gives the training targets as arrays, in one or more pieces.
ReadTargets = Callable[[], Iterable[Any]]


@dataclass(frozen=True, kw_only=True)
class Objective:
    loss: keras.losses.Loss
    """With several outputs, it is a dict of losses in the order of the outputs."""
    metrics: list[keras.metrics.Metric]
    score_whole_set: WholeSetScorer | None = None
    whole_set_metrics: tuple[str, ...] = ()
    """The names of the figures that `score_whole_set` gives."""
    head: Head | None = None
    """Set when the model's outputs score classes."""
    ignores_padding: bool = False
    """Whether rows that only fill a micro-batch are sure to reach no loss or metric."""
    draw_overlays: DrawOverlays | None = None
    notices: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class TrainedModel:
    model: keras.Model
    problem: Problem
    codec: Codec
    example: Any
    """A batch of one input, as the model takes it."""
    outputs: OutputSpec
    micro_batch_size: int
    """Examples that the device is known to hold at once."""
    family: Family | None = None
    """The preset of `model=hub`, read from the run's own copy."""

    @property
    def info(self) -> DataInfo:
        return self.codec.info

    def class_names(self, count: int) -> list[str]:
        return self.problem.names_of(count)


@dataclass(frozen=True, kw_only=True)
class Output:
    """One of a model's outputs, as a task with that output alone sees it."""

    task: "Task"
    spec: OutputSpec
    problem: Problem
    name: str | None = None
    """The target's name, if there are several."""
    index: str | int | None = None
    """The output's key or index in what the model returns, if there are several."""

    def targets_in(self, targets: Any) -> Any:
        return targets if self.name is None else targets[self.name]

    def pick(self, targets: Any, predictions: Any) -> tuple[Any, Any]:
        """This output's own part of the targets and of the predictions."""
        own = predictions if self.name is None else predictions[self.index]
        return self.targets_in(targets), own

    def prefixed(self, name: str) -> str:
        """The name of one of this output's metrics or tensors, among those of all the outputs."""
        return name if self.name is None else f"{short_name(self.name)}_{name}"


class Guess(NamedTuple):
    """A predictor that ignores its inputs, whose scores a model has to beat."""

    description: str
    """What it predicts, such as "the mean"."""
    outputs: np.ndarray | None = None
    """What it returns, in a shape that broadcasts to an example's outputs."""
    score: Callable[[np.ndarray], dict[str, float]] | None = None
    """In place of `outputs`, where those would be huge or random: the scores on some targets."""


class Report(NamedTuple):
    """How `gacli evaluate` gets one output's figures for each class."""

    figures: Callable[..., ClassFigures]
    """Gets the result of `metric` or, without one, the whole set's targets and outputs."""
    metric: keras.Metric | None = None
    """Is updated during the pass, so that the outputs need not be kept."""


class Apply(Protocol):
    """Runs a function of the model's inputs over a split, and returns its rows in order."""

    def __call__(self, split: Split, function: Callable[[Any], Any], spec: Any = None) -> Any: ...


class Task(abc.ABC):
    """`gacli.tasks.<task.name>.TASK` is the subclass. Its keys are in `config/schema/tasks/`.

    Only `objective` is required. No other code asks which task it has: it calls these hooks.
    """

    target_codec: ClassVar[type[TargetCodec]]
    lists_mistakes: ClassVar[bool] = False
    """Whether a run keeps its examples of highest loss, where each has one class."""
    predicts_folds: ClassVar[bool] = True
    """Whether a run on one fold writes a row for each held-out example."""

    def __init__(self, config: TaskConfig) -> None:
        self.config = config

    # Before training.

    @property
    def targets(self) -> TargetCodec:
        return self.target_codec(self.config.name)

    def fit(self, data: Data) -> Data:
        """Add what the loss must know of the training data to its `info`."""
        weights = self.class_weights(data.info, lambda: target_chunks(data.train))
        return replace(data, info=replace(data.info, class_weights=weights)) if weights else data

    def class_weights(self, info: DataInfo, read: ReadTargets) -> tuple[float, ...] | None:
        return None

    def problem(self, info: DataInfo) -> Problem:
        """What the model must take and give. A field that `info` has too gets its value."""
        shared = {one.name for one in fields(Problem)} & {one.name for one in fields(DataInfo)}
        values = {name: getattr(info, name) for name in shared - {"classes", "outputs"}}
        values |= {
            "input_shape": tuple(info.input_shape),
            "target_shape": tuple(info.target_shape),
            "class_names": info.class_names or (),
            "inputs": {
                name: InputSpec(one["kind"], tuple(one["shape"]), one["dtype"])
                for name, one in info.inputs.items()
            },
        }
        return Problem(task=self.config.name, **values)

    def wrap(
        self,
        model: keras.Model,
        problem: Problem,
        outputs: OutputSpec,
        data: Data,
        lora: Lora | None,
    ) -> tuple[keras.Model, OutputSpec, Data]:
        """Return the model that the loss scores, its outputs, and the data as it takes it."""
        if not (count := data.inputs_per_example):
            return model, outputs, data
        whole = EachInput(model, outputs.shape)
        return whole, replace(outputs, shape=(count, *outputs.shape)), data

    def outputs(self, spec: OutputSpec, problem: Problem) -> list[Output]:
        return [Output(task=self, spec=spec, problem=problem)]

    @abc.abstractmethod
    def objective(self, outputs: OutputSpec, problem: Problem) -> Objective:
        """The task's own loss and metrics. Raises `OutputMismatch` if the model does not fit."""

    def token_loss(self, model: keras.Model, loss: keras.Loss) -> Any:
        """The `TokenCrossEntropy` in the loss or in the model from `wrap`, if there is one."""
        return None

    def whole_logits_reader(self) -> str | None:
        """The key, if any, that keeps `token_loss` from forming its logits in chunks."""
        return None

    def texts(self, inputs: Any, targets: Any) -> tuple[tf.Tensor, tf.Tensor]:
        """For a causal problem: the tokens that the model runs on, and which have a target."""
        return inputs, targets != IGNORED_LABEL

    def prepare(  # noqa: B027
        self,
        model: keras.Model,
        load_start: Callable[[bool], keras.Model],
        splits: Sequence[Split],
        apply: Apply,
        notify: Notify,
    ) -> None:
        """Compute once, on all workers, what the model from `wrap` needs to score `splits`.

        `load_start` gives the model that the run began with, with or without `lora.path`.
        """

    # For scores.

    def keep(self, outputs: Sequence[Output], targets: Any, predictions: Any) -> tuple:
        """What a scoring pass keeps of a micro-batch for `whole_set`, with a row per example."""
        return targets, predictions

    def whole_set(
        self, split: Split, kept: Sequence[Any], run: Callable[[Split], Sequence[Any]]
    ) -> Sequence[Any]:
        """The arguments of `score_whole_set`, from what was `kept`. `run` passes over more data."""
        return kept

    def guess(self, output: Output, targets: np.ndarray) -> Guess | None:
        """The trivial predictor for these training targets: by default, the mean of numbers."""
        shape = output.spec.shape
        if targets.dtype.kind != "f" or math.prod(targets.shape[1:]) != math.prod(shape):
            return None
        known = ~np.isnan(targets)
        totals = targets.sum(axis=0, dtype=np.float64, where=known)
        return Guess("the mean", (totals / np.maximum(known.sum(axis=0), 1)).reshape(shape))

    def report(self, output: Output, notify: Notify) -> Report | None:
        """The figures for each class that `gacli evaluate` gives, if any."""
        return None

    # For predictions and exports.

    def decode(self, outputs: tf.Tensor, trained: TrainedModel) -> dict[str, tf.Tensor]:
        """Name a batch's outputs, for `export` and `predict`. An .npy holds the first."""
        return {"predictions": tf.cast(outputs, tf.float32)}

    def columns(self, decoded: Decoded, trained: TrainedModel, request: PredictRequest) -> Columns:
        """The fields that `gacli predict` writes for a batch's decoded outputs."""
        values = decoded["predictions"]
        return {"prediction": as_numbers(values.ravel() if values[0].size == 1 else values)}


def as_numbers(values: np.ndarray) -> Any:
    """Convert to Python floats that print with float32's digits, and no more."""
    import pyarrow as pa  # It is far faster at this than NumPy.

    shortest = pa.array(np.ravel(values)).cast(pa.string()).cast(pa.float64())
    return shortest.to_numpy().reshape(np.shape(values)).tolist()
