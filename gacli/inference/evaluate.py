"""`gacli evaluate`: a run's model scored on its validation data, or on other data."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from gacli.accumulation.micro_batches import Splitter
from gacli.accumulation.objective import loss_variables
from gacli.accumulation.scoring import Scorer
from gacli.accumulation.trace import trace_model
from gacli.assembly.build import BASE_MODEL, load_data, sample, starting_model
from gacli.assembly.loss_weights import load_loss_weights
from gacli.assembly.variables import weights_digest
from gacli.config.batch import BatchPlan, ceil_div
from gacli.config.schema import Config
from gacli.data.base import Data, Split
from gacli.errors import UserError
from gacli.inference.load import open_trained, with_kept_preset
from gacli.pipeline.blocks import batch_spec
from gacli.runs.evaluation import ClassFigures, Evaluation
from gacli.runs.folder import RunFolder
from gacli.scoring.evaluation import Evaluator
from gacli.scoring.mistakes import find_mistakes, is_classifier, most_examples
from gacli.scoring.reference import fill_reference
from gacli.strategies.context import DistributedContext
from gacli.tasks import make_task
from gacli.tasks.base import Objective, Output, TrainedModel
from gacli.tasks.confusion import MAX_CLASSES, ConfusionMatrix
from gacli.tasks.head import find_head
from gacli.tasks.multi_label import MultiLabel
from gacli.tasks.multi_output.scoring import OfOutput
from gacli.tasks.objective import objective
from gacli.tasks.rewards import Rewards
from gacli.training.engine import make_forward, model_spec
from gacli.training.trimming.choice import choose_trimming


def evaluate(given: Config, model_path: Path, on_test: bool = False) -> Evaluation:
    trained = open_trained(given, model_path)
    config = with_kept_preset(given, RunFolder(model_path.parent))
    data = load_data(config, saved=trained.info)
    if on_test and not data.test:
        raise UserError("The run has no test split. Leave out --test, or add dataset.test_path.")
    data = replace(data, validation=data.test if on_test else data.validation, test=None)
    task = make_task(config.task)
    model, spec, data = task.wrap(trained.model, trained.problem, trained.outputs, data, None)
    trained = replace(trained, model=model, outputs=spec)
    measured = objective(config.task, trained.outputs, trained.problem, sample(data)[1])
    split = data.validation or data.train
    if isinstance(model, Rewards):
        reference = reference_model(given, trained, RunFolder(model_path.parent))
        trims = bool(RunFolder(model_path.parent).read_result().get("trim_padding"))
        fill_reference(model, reference, data, [split], one_device(), trims)
        del reference
    notices = (*data.notices, *data.warnings)
    if not load_loss_weights(loss_variables(measured.loss, trained.model), model_path):
        notices += ("The run saved no weights for its loss, so that has its starting ones.",)
    outputs = task.outputs(trained.outputs, trained.problem)
    if any(_has_too_many_classes(output) for output in outputs):
        notices += (f"Figures per class are left out, as there are over {MAX_CLASSES:,} classes.",)
    matrices = {one.name: matrix for one in outputs if (matrix := _confusion_matrix(one))}
    counters = [
        OfOutput(matrices[one.name], one) if one.name else matrices[None]
        for one in outputs
        if one.name in matrices
    ]
    measured = replace(measured, metrics=[*measured.metrics, *counters])
    finds_mistakes = any(map(is_classifier, outputs)) and split.size <= most_examples(outputs)
    kept: list[Any] = []
    if finds_mistakes or any(isinstance(output.task, MultiLabel) for output in outputs):
        measured = _keeping_outputs(measured, kept)
    metrics = score(config, trained, measured, data, split)
    for counter in counters:
        del metrics[counter.name]
    mistakes = None
    if finds_mistakes:
        indices = np.arange(split.size)
        mistakes = find_mistakes(config, outputs, data, split, indices, kept, model_path.name)
    if data.validation is None:
        notices += ("The run had no validation data, so these figures are of its training data.",)
    prefix = "test_" if on_test else "" if data.validation is None else "val_"
    return Evaluation(
        examples=split.size,
        metrics={prefix + name: value for name, value in metrics.items()},
        outputs={one.name: _figures(one, matrices.get(one.name), kept) for one in outputs},
        notices=notices,
        mistakes=mistakes,
    )


def _has_too_many_classes(output: Output) -> bool:
    return output.task.has_confusion_matrix and (output.problem.classes or 0) > MAX_CLASSES


def _confusion_matrix(output: Output) -> ConfusionMatrix | None:
    if not output.task.has_confusion_matrix or _has_too_many_classes(output):
        return None
    head = find_head(output.spec, output.problem)
    return head and ConfusionMatrix(head, 2 if head.is_binary else output.spec.shape[-1])


def _keeping_outputs(measured: Objective, kept: list[Any]) -> Objective:
    """Scoring then puts the whole set's targets and outputs in `kept`."""

    def keep(targets: Any, outputs: Any) -> dict[str, float]:
        kept.extend((targets, outputs))
        return measured.score_whole_set(targets, outputs) if measured.score_whole_set else {}

    return replace(measured, score_whole_set=keep)


def _figures(output: Output, matrix: ConfusionMatrix | None, kept: list[Any]) -> ClassFigures:
    if isinstance(task := output.task, MultiLabel):
        return ClassFigures(
            per_label=task.per_label(output.spec, output.problem, *output.pick(*kept))
        )
    confusion = matrix.result().numpy().tolist() if matrix else []
    return ClassFigures(
        class_names=output.problem.names_of(len(confusion)),
        confusion=confusion,
        class_figures=task.class_figures,
    )


def reference_model(config: Config, trained: TrainedModel, folder: RunFolder) -> keras.Model:
    """DPO's reference, which the saved model no longer holds."""
    keras.config.set_dtype_policy(config.precision)
    model, _ = starting_model(config, trained.problem, trained.example)
    recorded = folder.read_result().get("starting_weights", {}).get(BASE_MODEL)
    if recorded not in (None, weights_digest(model.weights)):
        raise UserError(
            "The base model changed since the run began, and rewards are measured against it. "
            "Put its files back as they were."
        )
    return model


def one_device() -> DistributedContext:
    return DistributedContext(
        strategy=tf.distribute.get_strategy(),
        accelerator="gpu" if tf.config.get_visible_devices("GPU") else "cpu",
        devices=(),
    )


def score(
    config: Config, trained: TrainedModel, measured: Objective, data: Data, split: Split
) -> dict[str, float]:
    """Score as the run's validation does, but on the one device that holds the model."""
    batch = config.global_batch_size or split.size
    accum_steps = ceil_div(batch, trained.micro_batch_size)
    plan = BatchPlan(global_batch_size=batch, replicas=1, accum_steps=accum_steps)
    spec = model_spec(batch_spec(split, plan.micro_batch_size), data.to_model_input)
    model = trained.model
    model.compile(optimizer=None, loss=measured.loss)
    forward, scope = make_forward(config, model, model, data)
    trace, dist = trace_model(forward, spec), one_device()
    trimming, _ = choose_trimming(
        config, data, forward, measured.metrics, dist.accelerator, bool(scope.fault)
    )
    scorer = Scorer(
        forward=forward,
        trace=trace,
        splitter=Splitter(
            micro_batch_size=plan.micro_batch_size, share_size=batch, trimming=trimming
        ),
        metrics=measured.metrics,
        prepare=lambda batch, training: batch._replace(x=data.to_model_input(batch.x)),
    )
    return Evaluator(scorer, split, plan, dist, measured.score_whole_set).run()
