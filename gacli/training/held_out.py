"""What a run does with its held-out examples once it has ended."""

from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from gacli.assembly.adapter_file import read_adapters
from gacli.assembly.build import Assembly, outputs_of, sample
from gacli.assembly.loss_weights import lacks_loss_weights, load_loss_weights
from gacli.assembly.position import Position
from gacli.assembly.variables import snapshot
from gacli.compat.compiled import uncompiled
from gacli.config.metric_names import overall
from gacli.config.schema import Config
from gacli.config.schema.tasks import IGNORED_LABEL
from gacli.data.arrays import ArrayCodec
from gacli.data.base import Data, DataInfo, Split
from gacli.models.lora import changing_weights
from gacli.runs.events import Notice
from gacli.runs.files import writing
from gacli.runs.folder import RunFolder
from gacli.runs.integrity import find_damage
from gacli.runs.predictions import Columns, Destination, PredictRequest, write_records
from gacli.scoring.baseline import score_baseline
from gacli.scoring.evaluator import Evaluator
from gacli.scoring.mistakes import score_mistakes
from gacli.tasks.base import TrainedModel, as_numbers
from gacli.training.checkpoints import broadcast_checkpoint


def score_held_out(
    config: Config, evaluator: Evaluator, folder: RunFolder, position: Position
) -> list[Notice]:
    """Write the mistakes, a fold's predictions and the baseline, and score the test split.

    All workers must call it, once the last model is saved. The test's figures go to `position`.
    """
    assembly, is_chief = evaluator.assembly, evaluator.dist.is_chief
    data, lines = assembly.data, []
    if (mistakes := score_mistakes(config, evaluator, folder.trained_model().name)) and is_chief:
        with writing(folder.path):
            mistakes.write(folder.mistakes)
    if config.dataset.fold is not None and data.validation and assembly.task.predicts_folds:
        _write_out_of_fold(config, evaluator, data.validation, folder)
    splits = {"val_": data.validation} if data.validation else {"": data.train}
    if data.test:
        lines.append(_score_test(evaluator, data.test, folder, position))
        splits["test_"] = data.test
    evaluator.cases.write(folder)
    if is_chief and (baseline := score_baseline(assembly, evaluator.scorer.forward.losses, splits)):
        with writing(folder.path):
            folder.update_result(baseline=baseline.model_dump())
        lines.append(baseline.beside(position.metrics))
    return [Notice(line) for line in lines]


def _score_test(evaluator: Evaluator, split: Split, folder: RunFolder, position: Position) -> str:
    """Add the best model's figures to the position's metrics, and return a line with them."""
    assembly, dist, of_loss = (
        evaluator.assembly,
        evaluator.dist,
        evaluator.scorer.forward.losses.variables,
    )
    weights = [*changing_weights(assembly.saved_model), *of_loss]
    restore = snapshot(weights, dist.strategy)
    # Only the chief has the run's files.
    has_best = dist.is_chief and position.best_step is not None
    has_best = has_best and _load_best(assembly, of_loss, folder)
    if dist.workers > 1:
        best = {str(i): weight.numpy() for i, weight in enumerate(weights)} if has_best else None
        for index, value in (broadcast_checkpoint(dist, best) or {}).items():
            weights[int(index)].assign(value)
    scores = {f"test_{name}": value for name, value in evaluator.score(split).items()}
    restore()
    position.metrics |= scores
    model = f"the best model, of step {position.best_step:,}" if has_best else "the last model"
    figures = "  ".join(f"{name} {scores[name]:.4g}" for name in overall(scores))
    return f"The test split, with {model}: {figures}"


def _load_best(assembly: Assembly, of_loss: Sequence[keras.Variable], folder: RunFolder) -> bool:
    """Load the best weights. Return False if one of their files was lost."""
    if lacks_loss_weights(of_loss, folder.best_model):
        return False
    if assembly.lora and folder.best_adapters.exists():
        _, arrays = read_adapters(folder.best_adapters)
        for name, weight in assembly.lora.weights.items():
            weight.assign(arrays[name])
    elif assembly.lora or find_damage(folder.best_model):
        return False
    else:
        with uncompiled(assembly.saved_model):
            keras.Model.load_weights(assembly.saved_model, folder.best_model)
    load_loss_weights(of_loss, folder.best_model)
    return True


def _write_out_of_fold(
    config: Config, evaluator: Evaluator, split: Split, folder: RunFolder
) -> None:
    """Predict the fold with the last model. The best one was chosen by these very examples."""
    assembly = evaluator.assembly
    data, task = assembly.data, assembly.task
    if data.inputs_per_example:
        return
    example = sample(data)[0]
    trained = TrainedModel(
        model=assembly.saved_model,
        problem=assembly.problem,
        codec=ArrayCodec(data.info),
        example=example,
        outputs=outputs_of(assembly.saved_model, config.model, assembly.problem, example),
        micro_batch_size=evaluator.plan.micro_batch_size,
    )
    request = PredictRequest("", Destination("csv", folder.out_of_fold), {})
    batches = evaluator.batches(
        split, lambda batch: (batch.y, task.decode(evaluator.outputs(batch), trained))
    )

    def blocks() -> Iterator[Columns]:
        end = 0
        for truth, decoded in batches:
            indices = range(end, end := end + len(tf.nest.flatten(truth)[0]))
            yield (
                _origins(split, indices, data)
                | {"fold": [config.dataset.fold] * len(indices)}
                | _true_targets(truth, data.info)
                | task.columns(decoded, trained, request)
            )

    if evaluator.dist.is_chief:
        write_records(blocks(), request.destination)
    deque(batches, maxlen=0)  # The other workers only compute their shares.


def _true_targets(targets: Any, info: DataInfo, key: str = "target") -> Columns:
    """A batch's targets, with classes by their names."""
    if isinstance(targets, dict):
        named = (_true_targets(y, info.of_output(n), f"{n}_target") for n, y in targets.items())
        return {name: column for columns in named for name, column in columns.items()}
    names = np.array(info.class_names or (), object)
    if targets.dtype.kind == "f":
        return {key: as_numbers(targets.ravel() if targets[0].size == 1 else targets)}
    if not len(names):
        return {key: targets.tolist()}
    if targets.ndim == 1:
        return {key: np.where(targets == IGNORED_LABEL, "", names[targets]).tolist()}
    are_sets = targets.shape[1:] == names.shape and targets.max() <= 1
    return {key: [";".join(names[row == 1]) for row in targets] if are_sets else targets.tolist()}


def _origins(split: Split, indices: range, data: Data) -> Columns:
    places = indices if split.positions is None else split.positions[indices].tolist()
    origins: Columns = {"index": list(places)}
    if split.name_of:
        origins[data.info.preprocessing.get("id", "input")] = list(map(split.name_of, indices))
    return origins
