"""What a run does with held-out examples once it has ended: the test, and a fold's predictions."""

from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from gacli.assembly.adapter_file import read_adapters
from gacli.assembly.build import Parts, outputs_of, sample
from gacli.assembly.loss_weights import load_loss_weights
from gacli.assembly.position import Position
from gacli.assembly.variables import snapshot
from gacli.compat.compiled import uncompiled
from gacli.compat.variables import as_single_device
from gacli.config.batch import BatchPlan
from gacli.config.schema import Config
from gacli.config.schema.tasks import IGNORED_LABEL
from gacli.data.arrays import ArrayCodec
from gacli.data.base import Data, DataInfo, Split
from gacli.data.splits import chunks
from gacli.models.lora import changing_weights
from gacli.runs.class_metrics import overall
from gacli.runs.events import Notice
from gacli.runs.folder import RunFolder
from gacli.runs.integrity import find_damage
from gacli.runs.predictions import Destination, PredictRequest, Record, write_records
from gacli.scoring.evaluation import Evaluator, fresh_metrics
from gacli.strategies.context import DistributedContext
from gacli.tasks import make_task
from gacli.tasks.base import TrainedModel, as_numbers
from gacli.training.checkpoints import broadcast_checkpoint
from gacli.training.engine import Engine


def finish_held_out(
    config: Config,
    parts: Parts,
    engine: Engine,
    plan: BatchPlan,
    dist: DistributedContext,
    folder: RunFolder,
    position: Position,
) -> list[Notice]:
    """Add the best model's figures on the test split to the position's metrics.

    All workers must call it, once the last model is saved.
    """
    if config.dataset.fold is not None and dist.is_chief:
        _write_out_of_fold(config, parts, plan.micro_batch_size, folder)
    if not parts.data.test:
        return []

    weights = [*changing_weights(parts.saved_model), *engine.loss_variables]
    restore = snapshot(weights, dist.strategy)
    # Only the chief has the run's files.
    has_best = dist.is_chief and bool(position.best_step) and _load_best(parts, engine, folder)
    if dist.workers > 1:
        best = {str(i): weight.numpy() for i, weight in enumerate(weights)} if has_best else None
        for index, value in (broadcast_checkpoint(dist, best) or {}).items():
            weights[int(index)].assign(value)
    evaluator = Evaluator(engine.scorer, parts.data.test, plan, dist, parts.score_whole_set)
    try:
        with fresh_metrics(parts.metrics, dist.strategy):
            scores = {f"test_{name}": value for name, value in evaluator.run().items()}
    finally:
        evaluator.close()
    restore()
    position.metrics |= scores
    model = f"the best model, of step {position.best_step:,}" if has_best else "the last model"
    figures = "  ".join(f"{name} {scores[name]:.4g}" for name in overall(scores))
    return [Notice(f"The test split, with {model}: {figures}")]


def _load_best(parts: Parts, engine: Engine, folder: RunFolder) -> bool:
    """Returns False if the file was lost, which the resume has warned of."""
    if parts.lora and folder.best_adapters.exists():
        _, arrays = read_adapters(folder.best_adapters)
        for name, weight in parts.lora.weights.items():
            weight.assign(arrays[name])
    elif parts.lora or find_damage(folder.best_model):
        return False
    else:
        with uncompiled(parts.saved_model):
            keras.Model.load_weights(parts.saved_model, folder.best_model)
    load_loss_weights(engine.loss_variables, folder.best_model)
    return True


def _write_out_of_fold(config: Config, parts: Parts, batch_size: int, folder: RunFolder) -> None:
    """Predict the fold with the last model. The best one was chosen by these very examples."""
    data, split, task = parts.data, parts.data.validation, make_task(config.task)
    targets = task.targets
    if not split or not targets.has_labels or targets.has_masks or data.inputs_per_example:
        return
    problem, example = task.problem(data.info), sample(data)[0]
    trained = TrainedModel(
        model=parts.saved_model,
        problem=problem,
        codec=ArrayCodec(data.info),
        example=example,
        outputs=outputs_of(parts.saved_model, config.model, problem, example),
        micro_batch_size=batch_size,
    )
    request = PredictRequest("", Destination("csv", folder.out_of_fold), {})

    def batches() -> Iterator[tuple[list[Record], Any]]:
        for indices in chunks(np.arange(split.size), batch_size):
            inputs, truth, _ = split.fetch(tf.constant(indices, tf.int64))
            truth = tf.nest.map_structure(np.asarray, truth)
            heads = [
                _origin(split, index, data)
                | {"fold": config.dataset.fold}
                | _true_targets(tf.nest.map_structure(lambda y, r=row: y[r], truth), data.info)
                for row, index in enumerate(indices.tolist())
            ]
            yield heads, data.to_model_input(inputs)

    results = task.apply_to(trained, batches())
    records = (head | task.record(decoded, trained, request) for head, decoded in results)
    with as_single_device(parts.saved_model.variables):
        write_records(records, request.destination)


def _true_targets(target: Any, info: DataInfo, key: str = "target") -> Record:
    """One example's targets, with classes by their names."""
    if isinstance(target, dict):
        named = (_true_targets(y, info.of_output(n), f"{n}_target") for n, y in target.items())
        return {name: value for record in named for name, value in record.items()}
    names = np.array(info.class_names or (), object)
    if target.dtype.kind == "f":
        return {key: as_numbers(target.reshape(()) if target.size == 1 else target)}
    if not len(names):
        return {key: target.tolist()}
    if target.ndim == 0:
        return {key: "" if target == IGNORED_LABEL else names[target]}
    is_set = target.shape == names.shape and target.max() <= 1
    return {key: ";".join(names[target == 1]) if is_set else target.tolist()}


def _origin(split: Split, index: int, data: Data) -> Record:
    origin: Record = {"index": index if split.positions is None else int(split.positions[index])}
    if split.name_of:
        origin[data.info.preprocessing.get("id", "input")] = split.name_of(index)
    return origin
