"""From a config to the data, the model, and what is measured."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import gacli.data
from gacli.config.models import FileConfig, ModelConfig
from gacli.config.schema import Config
from gacli.config.section import Target
from gacli.data.source import Data, DataInfo
from gacli.errors import UserError
from gacli.models.build import build_model, check_saves, data_wishes
from gacli.models.freeze import freeze
from gacli.models.outputs import Outputs, check_vocabulary, probe
from gacli.models.problem import Problem
from gacli.models.targets import instantiate
from gacli.training.tasks import objective

SAMPLE_SIZE = 3


@dataclass(frozen=True, kw_only=True)
class Parts:
    data: Data
    """Its notices include the model's."""
    model: keras.Model
    loss: keras.losses.Loss
    metrics: list[keras.metrics.Metric]
    callbacks: list[keras.callbacks.Callback]


def assemble(config: Config, announce: Callable[[str], None] = lambda message: None) -> Parts:
    """Call it inside the strategy's scope. `announce` is told before slow work starts."""
    allow_imports(config)
    data = gacli.data.load(
        config.dataset,
        task=config.task.name,
        seed=config.seed,
        announce=announce,
        **data_wishes(config.model),
    )
    problem = problem_of(config, data.info)
    inputs, targets = sample(data)

    # Preparing a dataset may draw random numbers, which must not move the starting weights.
    keras.utils.set_random_seed(config.seed)
    model = build_model(config.model, problem)
    outputs = outputs_of(model, config.model, problem, inputs)
    check_saves(model)
    freeze(model, config.model.freeze)

    goal = objective(config.task, outputs, problem, targets)
    notices = (*data.notices, *goal.notices, *model_notices(config, model, problem, targets))
    return Parts(
        data=replace(data, notices=notices),
        model=model,
        loss=goal.loss,
        metrics=goal.metrics,
        callbacks=[callback(target, index) for index, target in enumerate(config.callbacks)],
    )


def allow_imports(config: Config) -> None:
    """Nested targets and `model.custom_objects` come from `import_dir` too."""
    if config.import_dir is not None:
        sys.path.insert(0, str(config.import_dir))


def problem_of(config: Config, info: DataInfo) -> Problem:
    is_regression = config.task.name == "regression"
    return Problem(
        task=config.task.name,
        input_shape=tuple(info.input_shape),
        input_dtype=info.input_dtype,
        target_shape=tuple(info.target_shape),
        classes=None if is_regression else max(info.classes or 0, 2),
        vocabulary_size=info.vocabulary_size,
        pad_id=info.pad_id,
    )


def sample(data: Data) -> tuple[Any, Any]:
    """The first example's inputs as the model gets them, and the first few targets."""
    indices = tf.range(SAMPLE_SIZE, dtype=tf.int64) % data.train.size
    inputs, targets, _ = data.train.fetch(indices)
    return data.to_model_input(tf.nest.map_structure(lambda x: x[:1], inputs)), targets


def outputs_of(model: keras.Model, config: ModelConfig, problem: Problem, inputs: Any) -> Outputs:
    if not isinstance(config, FileConfig | Target):
        return Outputs(model.output_shape[1:])  # gacli's own heads give logits
    outputs = probe(model, inputs)
    check_vocabulary(model, problem)
    return outputs


def model_notices(config: Config, model: keras.Model, problem: Problem, targets: Any) -> list[str]:
    notices = []
    if model.compiled:
        notices.append(
            "The model comes compiled. Its optimizer, loss and metrics are not used: set "
            "`optimizer`, `task.loss` and `task.metrics`."
        )
    could_be_one_hot = problem.classes == 2 and len(problem.output_shape) == 2
    if could_be_one_hot and config.task.loss is None and np.all(np.sum(targets, axis=-1) == 1):
        notices.append(
            f"Each example has {problem.target_shape[0]} labels, each 0 or 1, and each is "
            "predicted on its own. If they are one-hot, give class numbers: labels.argmax(-1)."
        )
    return notices


def callback(config: Target, index: int) -> keras.callbacks.Callback:
    made = instantiate(config, f"callbacks.{index}")
    if not isinstance(made, keras.callbacks.Callback):
        raise UserError(
            f"callbacks.{index}: {config.target} gave {type(made).__name__}, not a Keras Callback."
        )
    return made
