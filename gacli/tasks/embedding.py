"""`task=embedding`: a vector for each input, close to the vectors of the inputs that match it."""

import copy
from dataclasses import replace

import keras
import numpy as np
import tensorflow as tf

from gacli.config.schema.tasks import EmbeddingConfig
from gacli.data.base import DataInfo
from gacli.data.targets import Identities
from gacli.data.text import TextCodec
from gacli.errors import UserError
from gacli.models.outputs import OutputMismatch, OutputSpec
from gacli.models.spec import Problem
from gacli.runs.predictions import PredictRequest, Record
from gacli.tasks.base import Decoded, Guess, Objective, Output, Task, TrainedModel, as_numbers
from gacli.tasks.contrastive import Contrastive, InBatchNegatives, SupervisedContrastive
from gacli.tasks.predictor import Predictor
from gacli.tasks.retrieval import chance_scores, retrieval_scores

DEFAULT_DIMENSIONS = 128


class Embedding(Task):
    config: EmbeddingConfig
    target_codec = Identities

    def problem(self, info: DataInfo) -> Problem:
        size = self.config.dimensions or DEFAULT_DIMENSIONS
        return replace(super().problem(info), vector_size=size)

    def objective(self, outputs: OutputSpec, problem: Problem) -> Objective:
        loss = self._loss(outputs.shape, problem.target_shape)
        if self.config.dimensions not in (None, outputs.shape[-1]):
            raise UserError(
                f"task.dimensions is {self.config.dimensions}, but this model's vectors have "
                f"{outputs.shape[-1]} numbers. Remove task.dimensions."
            )
        metrics = [LearnedScale(loss)] if self.config.learn_scale else []
        return Objective(
            loss=loss,
            metrics=metrics,
            score_whole_set=retrieval_scores,
            whole_set_metrics=self.config.whole_set_metrics,
        )

    def _loss(self, outputs: tuple[int, ...], targets: tuple[int, ...]) -> Contrastive:
        config = self.config
        if len(outputs) == 2 and outputs[0] > 1 and targets in ((), outputs[:1]):
            return InBatchNegatives(config.scale, config.learn_scale, config.symmetric)
        if len(outputs) != 1 or outputs[0] < 2 or targets:
            raise OutputMismatch(
                f"The model returns shape {outputs} for an example, whose labels have shape "
                f"{targets}. task=embedding needs one vector and one label, or the vectors of a "
                "pair, as from keras.ops.stack([first, second], axis=1)."
            )
        if config.symmetric:
            raise UserError(
                "task.symmetric applies to pairs. With a label and a vector for each example, "
                "every example is a query already, so remove it."
            )
        return SupervisedContrastive(config.scale, config.learn_scale)

    def guess(self, output: Output, targets: np.ndarray) -> Guess | None:
        shape = output.spec.shape
        if len(shape) not in (1, 2):  # The user's own loss may take other outputs.
            return None
        columns = shape[0] if len(shape) == 2 else 1
        return Guess("a random ranking", score=lambda ids: chance_scores(ids, columns))

    def decode(self, outputs: tf.Tensor, trained: TrainedModel) -> dict[str, tf.Tensor]:
        return {"embedding": tf.cast(outputs, tf.float32)}

    def record(self, decoded: Decoded, trained: TrainedModel, request: PredictRequest) -> Record:
        vector = decoded["embedding"]
        if request.destination.format not in ("csv", "tsv"):
            return {"embedding": as_numbers(vector)}
        return {f"embedding_{i}": value for i, value in enumerate(as_numbers(np.ravel(vector)))}


class ColumnPredictor(Predictor):
    """Embeds the texts of the column that `--column` names."""

    def write(self) -> int:
        if (column := self.request.options.get("column")) is not None:
            if not isinstance(self.trained.codec, TextCodec):
                raise UserError("--column names the texts to embed, and this run read no texts.")
            codec = copy.copy(self.trained.codec)
            options = codec.info.preprocessing | {"input": column, "format": "auto"}
            codec.info = replace(codec.info, preprocessing=options)
            self.trained = replace(self.trained, codec=codec)
            self.request = replace(self.request, options={})
        return super().write()


TASK, PREDICTOR = Embedding, ColumnPredictor


class LearnedScale(keras.Metric):
    """Reports the scale as it stands."""

    def __init__(self, loss: Contrastive) -> None:
        super().__init__(name="scale")
        self._loss = loss

    def update_state(
        self, y_true: tf.Tensor, y_pred: tf.Tensor, sample_weight: None = None
    ) -> None:
        pass

    def result(self) -> tf.Tensor:
        return self._loss.scale
