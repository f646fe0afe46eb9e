"""The task itself: its targets, its objective, and what it makes of the model's outputs."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import tensorflow as tf

from gacli.config.schema.tasks import SegmentationConfig
from gacli.data.base import DataInfo
from gacli.data.codec import Notify
from gacli.data.masks.targets import Masks
from gacli.errors import UserError
from gacli.models.outputs import OutputSpec
from gacli.models.spec import Problem
from gacli.tasks.base import Guess, Objective, Output, ReadTargets, Report, Task, TrainedModel
from gacli.tasks.class_weights import Weighting, resolve_weights
from gacli.tasks.classification import commonest_class, confusion_report
from gacli.tasks.head import classifier_head, find_head
from gacli.tasks.predictor import Predictor
from gacli.tasks.segmentation.dice import DiceCrossEntropy, Overlap
from gacli.tasks.segmentation.overlays import draw_overlays
from gacli.tasks.segmentation.writing import write_masks

OWN_LOSS = "task.loss gets class numbers, with -1 on ignored pixels and on the padding of crops."


class Segmentation(Task):
    config: SegmentationConfig
    predicts_folds = False

    @property
    def targets(self) -> Masks:
        return Masks(self.config)

    def problem(self, info: DataInfo) -> Problem:
        return replace(super().problem(info), classes=max(info.classes or 0, 2), per_pixel=True)

    def class_weights(self, info: DataInfo, read: ReadTargets) -> tuple[float, ...] | None:
        return resolve_weights(self.config.class_weights, self.problem(info), read)

    def objective(self, outputs: OutputSpec, problem: Problem) -> Objective:
        head, config = classifier_head(outputs, problem), self.config
        weighting = Weighting(problem.class_weights, config.label_smoothing)
        return Objective(
            loss=DiceCrossEntropy(head, config.dice_weight, config.cross_entropy_weight, weighting),
            metrics=[Overlap(head, problem.names_of(problem.classes or 0))],
            head=head,
            draw_overlays=partial(draw_overlays, head, problem),
            notices=(OWN_LOSS,) if config.loss else (),
        )

    def guess(self, output: Output, targets: np.ndarray) -> Guess | None:
        return commonest_class(output, targets)

    def report(self, output: Output, notify: Notify) -> Report | None:
        return confusion_report(output, ("dice", "iou", "precision", "recall"), notify)

    def decode(self, outputs: tf.Tensor, trained: TrainedModel) -> dict[str, tf.Tensor]:
        if not (head := find_head(trained.outputs, trained.problem)):
            return super().decode(outputs, trained)
        logits = head.logits(outputs)[..., : trained.problem.classes]
        classes = tf.argmax(logits, axis=-1, output_type=tf.int32)
        return {"probabilities": tf.nn.softmax(logits), "classes": classes}


class MaskWriter(Predictor):
    """Writes a mask image for each input."""

    def write(self) -> int:
        trained, request = self.trained, self.request
        if request.destination.format == "npy":
            return super().write()
        is_flat = len(trained.problem.target_shape) == 2
        if not (is_flat and find_head(trained.outputs, trained.problem)):
            raise UserError(
                f"Outputs of shape {trained.outputs.shape} do not make a mask image. Write them "
                "with --output NAME.npy."
            )
        source, output = Path(request.source), request.destination.path
        assert output
        names = trained.codec.read(source, self.notify).names
        results = (decoded["probabilities"] for _, decoded in self.results())
        return write_masks(results, names, source, output, trained.info)


PREDICTOR = MaskWriter
