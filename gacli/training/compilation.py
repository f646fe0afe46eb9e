"""Whether XLA compiles the step, and how much of it. Fixed rules, so that runs repeat."""

import re

import keras

from gacli.accumulation.survey import Survey
from gacli.compat.layers import all_layers
from gacli.config.schema import Config
from gacli.training.assembly import Parts

# On a CPU, XLA's convolutions take about 2.5 times as long as TensorFlow's own.
_SLOW_ON_CPU = re.compile("^Conv[23]D|DepthwiseConv")
_NOT_COMPILABLE = re.compile("PyFunc|String|LookupTable|^Decode|^Print|^Sparse(?!Softmax|ToDense)")


def xla_obstacle(model: keras.Model, survey: Survey) -> str | None:
    """What XLA is known to refuse in this model, if anything."""
    if refused := sorted(filter(_NOT_COMPILABLE.search, survey.op_types)):
        return f"the operation {refused[0]}"
    layers = (layer for layer in all_layers(model) if not layer.supports_jit)
    return next((f"the layer '{layer.name}'" for layer in layers), None)


def wants_xla(config: Config, accelerator: str, survey: Survey) -> bool:
    if config.jit != "auto":
        return config.jit
    if accelerator == "cpu":
        return not any(map(_SLOW_ON_CPU.search, survey.op_types))
    # On a GPU, XLA has no repeatable form of some operations, an embedding's gradient among them.
    return accelerator == "tpu" or not config.deterministic


def ignores_padding(parts: Parts, survey: Survey) -> bool:
    """Whether padded rows are sure to reach no loss, metric or statistic."""

    def made_by(thing: object, *packages: str) -> bool:
        return type(thing).__module__.partition(".")[0] in packages

    return (
        not (survey.stateful_layers or survey.random_layers or survey.adds_losses)
        and all(made_by(part, "gacli") for part in (parts.loss, *parts.metrics))
        and all(
            made_by(layer, "keras", "keras_hub") and not isinstance(layer, keras.layers.Lambda)
            for layer in all_layers(parts.model)
        )
    )
