"""`task=language_model`: each next token of a text."""

import math
from dataclasses import replace
from typing import ClassVar

import keras
import numpy as np
import tensorflow as tf

from gacli.config.schema.tasks import IGNORED_LABEL, LanguageModelConfig
from gacli.data.base import DataInfo
from gacli.data.chat import ChatCodec
from gacli.data.targets import NextTokens
from gacli.models.outputs import OutputSpec
from gacli.models.spec import Problem
from gacli.runs.predictions import one_by_one, write_records
from gacli.runs.progress import Progress
from gacli.tasks.base import Guess, Objective, Output, Task, TrainedModel
from gacli.tasks.class_weights import class_counts
from gacli.tasks.generation import continuations, replies
from gacli.tasks.head import Head, classifier_head, find_head
from gacli.tasks.logits import TokenCrossEntropy
from gacli.tasks.metrics import TargetMean
from gacli.tasks.predictor import Predictor


class LanguageModel(Task):
    config: LanguageModelConfig
    target_codec: ClassVar[type[NextTokens]] = NextTokens
    predicts_folds = False

    @property
    def targets(self) -> NextTokens:
        return self.target_codec(self.config.name, self.config.train_on)

    def problem(self, info: DataInfo) -> Problem:
        classes, added = max(info.classes or 0, 2), tuple(info.preprocessing.get("added_ids", ()))
        return replace(super().problem(info), classes=classes, causal=True, added_ids=added)

    def objective(self, outputs: OutputSpec, problem: Problem) -> Objective:
        head = classifier_head(outputs, problem)
        loss = TokenCrossEntropy(head)
        return Objective(loss=loss, metrics=[Perplexity(loss)], head=head, ignores_padding=True)

    def token_loss(self, model: keras.Model, loss: keras.Loss) -> TokenCrossEntropy | None:
        return loss if isinstance(loss, TokenCrossEntropy) else None

    def whole_logits_reader(self) -> str | None:
        config = self.config
        readers = {
            "task.loss": config.loss,
            "task.metrics": config.metrics,
            "task.loss_scope=batch": config.loss_scope == "batch",
        }
        return next((key for key, is_set in readers.items() if is_set), None)

    def guess(self, output: Output, targets: np.ndarray) -> Guess | None:
        log_shares = Head.LOGITS.outputs_for(class_counts(targets, output.problem.classes or 0))

        def score(tokens: np.ndarray) -> dict[str, float]:
            losses = -log_shares[tokens[tokens != IGNORED_LABEL]]
            loss = float(losses.mean()) if losses.size else math.nan
            return {"loss": loss, "perplexity": math.exp(loss)}

        return Guess("each token's frequency", score=score)

    def decode(self, outputs: tf.Tensor, trained: TrainedModel) -> dict[str, tf.Tensor]:
        head = find_head(trained.outputs, trained.problem)
        return {"logits": head.logits(outputs)} if head else super().decode(outputs, trained)


class Generator(Predictor):
    """Continues prompts, or replies to chats."""

    def write(self) -> int:
        trained, request = self.trained, self.request
        if isinstance(trained.codec, ChatCodec):
            records = replies(trained, trained.codec, request.source, **request.options)
            if request.destination.format == "text":  # A reply does not run on from its prompt.
                records = ({"reply": record["reply"]} for record in records)
        else:
            records = continuations(trained, request.source, **request.options)
        return write_records(one_by_one(Progress(self.announce).over(records)), request.destination)


TASK, PREDICTOR = LanguageModel, Generator


class Perplexity(TargetMean):
    """The exponential of the mean cross-entropy per token, not a mean of exponentials."""

    def __init__(self, loss: TokenCrossEntropy) -> None:
        super().__init__(name="perplexity")
        self.loss = loss

    def score(self, targets: tf.Tensor, outputs: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        return self.loss.already_scored(targets, outputs), self.loss.counted(targets, outputs)

    def result(self) -> tf.Tensor:
        return tf.exp(super().result())
