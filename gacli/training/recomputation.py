"""`recompute`: which blocks of a run's model are computed again in the backward pass."""

import keras

from gacli.accumulation.blocks import Block, find_blocks
from gacli.accumulation.trace import ModelTrace
from gacli.errors import UserError


def recomputable(model: keras.Model, trace: ModelTrace) -> list[Block]:
    """The repeated blocks that give the same result on a second call."""
    unrepeatable = set(_unrepeatable_layers(trace))
    blocks = [] if model in unrepeatable else find_blocks(model)
    return [block for block in blocks if unrepeatable.isdisjoint(block.layers)]


def required_blocks(model: keras.Model, trace: ModelTrace) -> list[Block]:
    """For `recompute=true`, under which having none is an error."""
    if blocks := recomputable(model, trace):
        return blocks
    if find_blocks(model):
        raise UserError(
            f"recompute=true: '{_unrepeatable_layers(trace)[0].name}' draws random numbers without "
            "a keras.random.SeedGenerator of its own, or changes its own weights, so a second call "
            "would differ from the first. Change that layer, or set recompute=false."
        )
    raise UserError(
        "recompute=true: the model has no repeated block, which is a run of several layers that "
        "occurs twice or, in a subclassed model, two layers that hold the same kinds of layer. "
        "Set recompute=false, and raise accum_steps to save memory."
    )


def _unrepeatable_layers(trace: ModelTrace) -> list[keras.Layer]:
    def has_seed(layer: keras.Layer) -> bool:
        """A recomputation starts from the seed's earlier value."""
        return any(isinstance(one, keras.random.SeedGenerator) for one in vars(layer).values())

    seedless = [one for one in trace.random_layers if not has_seed(one)]
    stateful = (one for one in trace.stateful_layers if one not in trace.random_layers)
    return seedless + [
        one for one in stateful if not isinstance(one, keras.layers.BatchNormalization)
    ]
