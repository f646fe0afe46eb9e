"""`task=embedding`: a vector for each input, close to the vectors of the inputs that match it."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from gacli.config.schema.tasks.embedding import CORRELATIONS, RETRIEVAL_METRICS, EmbeddingConfig
from gacli.data.base import Data, DataInfo, Split
from gacli.data.pairs.codec import PairsCodec
from gacli.data.pairs.source import Queries
from gacli.data.splits import target_chunks
from gacli.data.targets import Identities
from gacli.data.text import TextCodec
from gacli.errors import UserError
from gacli.models.lora import Lora
from gacli.models.outputs import OutputMismatch, OutputSpec
from gacli.models.spec import Problem
from gacli.runs.predictions import Columns, PredictRequest
from gacli.tasks.base import Decoded, Guess, Objective, Output, Task, TrainedModel, as_numbers
from gacli.tasks.contrastive import Contrastive, CoSent, InBatchNegatives, SupervisedContrastive
from gacli.tasks.predictor import Predictor
from gacli.tasks.retrieval import chance_scores, correlations, retrieval_scores

DEFAULT_DIMENSIONS = 128


class Embedding(Task):
    config: EmbeddingConfig
    target_codec = Identities
    _corpus_ids: np.ndarray | None = None

    def problem(self, info: DataInfo) -> Problem:
        size = self.config.dimensions or DEFAULT_DIMENSIONS
        return replace(super().problem(info), vector_size=size)

    def wrap(
        self,
        model: keras.Model,
        problem: Problem,
        outputs: OutputSpec,
        data: Data,
        lora: Lora | None,
    ) -> tuple[keras.Model, OutputSpec, Data]:
        if isinstance(data.train, Queries):
            self._corpus_ids = next(target_chunks(data.train.corpus))
        return super().wrap(model, problem, outputs, data, lora)

    def objective(self, outputs: OutputSpec, problem: Problem) -> Objective:
        config, width = self.config, _width(outputs)
        sizes = sorted(set(config.matryoshka) - {width}, reverse=True)
        loss = self._loss(outputs.shape, problem, sizes)
        if config.dimensions not in (None, width):
            raise UserError(
                f"task.dimensions is {config.dimensions}, but this model's vectors have "
                f"{width} numbers. Remove task.dimensions."
            )
        if sizes and sizes[0] > width:
            raise UserError(
                f"task.matryoshka has the size {sizes[0]}, but this model's vectors have {width} "
                "numbers. Give smaller sizes."
            )
        names = CORRELATIONS if _is_graded(problem) else RETRIEVAL_METRICS
        score: Callable[..., Any] = correlations if _is_graded(problem) else retrieval_scores
        by_size = {f"dim{size}_{names[0]}": size for size in sizes}

        def score_each_size(*arrays: np.ndarray) -> dict[str, float]:
            cut = {name: score(*arrays, size=size)[names[0]] for name, size in by_size.items()}
            return score(*arrays) | cut

        return Objective(
            loss=loss,
            metrics=[LearnedScale(loss)] if config.learn_scale else [],
            score_whole_set=score_each_size,
            whole_set_metrics=(*names, *by_size),
        )

    def _loss(self, outputs: tuple[int, ...], problem: Problem, sizes: list[int]) -> Contrastive:
        config, targets = self.config, problem.target_shape
        if _is_graded(problem) and len(outputs) == 2:
            if config.symmetric:
                raise UserError("A graded pair's loss is symmetric already. Remove task.symmetric.")
            return CoSent(config.scale, config.learn_scale, sizes=sizes)
        if len(outputs) == 2 and outputs[0] > 1 and targets in ((), outputs[:1]):
            return InBatchNegatives(config.scale, config.learn_scale, config.symmetric, sizes=sizes)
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
        return SupervisedContrastive(config.scale, config.learn_scale, sizes=sizes)

    def whole_set(
        self, split: Split, kept: Sequence[Any], run: Callable[[Split], Sequence[Any]]
    ) -> Sequence[Any]:
        """The ids and the vectors of the split and then, if it searches one, of its corpus."""
        return (*kept, *run(split.corpus)) if kept and isinstance(split, Queries) else kept

    def guess(self, output: Output, targets: np.ndarray) -> Guess | None:
        shape = output.spec.shape
        if len(shape) not in (1, 2):  # The user's own loss may take other outputs.
            return None
        if _is_graded(output.problem):
            return Guess("a random ranking", score=lambda _: dict.fromkeys(CORRELATIONS, 0.0))
        columns, corpus = shape[0] if len(shape) == 2 else 1, self._corpus_ids
        return Guess("a random ranking", score=lambda ids: chance_scores(ids, columns, corpus))

    def decode(self, outputs: tf.Tensor, trained: TrainedModel) -> dict[str, tf.Tensor]:
        if outputs.shape.rank > 1 and _width(trained.outputs) != outputs.shape[-1]:
            outputs = outputs[..., : _width(trained.outputs)]  # `--dimensions` asks for fewer.
        return {"embedding": tf.cast(outputs, tf.float32)}

    def columns(self, decoded: Decoded, trained: TrainedModel, request: PredictRequest) -> Columns:
        vectors = decoded["embedding"]
        if request.destination.format not in ("csv", "tsv"):
            return {"embedding": as_numbers(vectors)}
        by_dimension = as_numbers(vectors.reshape(len(vectors), -1).T)
        return {f"embedding_{i}": column for i, column in enumerate(by_dimension)}


def _width(outputs: OutputSpec) -> int:
    return outputs.shape[-1] if outputs.shape else 1


def _is_graded(problem: Problem) -> bool:
    """Scores have a mean, which ids and classes do not."""
    return problem.target_mean is not None


class Embedder(Predictor):
    """Embeds the texts of `--column`, each after its `--prompt`, and keeps `--dimensions`."""

    def write(self) -> int:
        options, codec = self.request.options, copy.copy(self.trained.codec)
        keys = dict(codec.info.preprocessing)
        if (column := options.get("column")) is not None:
            if not isinstance(codec, TextCodec):
                raise UserError("--column names the texts to embed, and this run read no texts.")
            keys |= {"input": column, "format": "auto"}
        if role := options.get("prompt"):
            if not (isinstance(codec, PairsCodec) and any(codec.prompts)):
                raise UserError("The run put no prompt before its texts. Leave out --prompt.")
            keys["role"] = role
        outputs = self.trained.outputs
        if size := options.get("dimensions"):
            if size > (width := _width(outputs)):
                raise UserError(f"--dimensions is {size}, but a vector has {width} numbers.")
            outputs = replace(outputs, shape=(*outputs.shape[:-1], size))
        codec.info = replace(codec.info, preprocessing=keys)
        self.trained = replace(self.trained, codec=codec, outputs=outputs)
        self.request = replace(self.request, options={})
        return super().write()


TASK, PREDICTOR = Embedding, Embedder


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
