"""What a model declares about itself: its repeated blocks and its head.

gacli's own models declare them as they are built. Only a user's model has its graph searched.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import keras

from gacli.compat.layers import all_layers

_ATTRIBUTE = "_declared_structure"


class LayerBlock(NamedTuple):
    """A block that is one layer, such as a nested model."""

    layer: keras.Layer
    design: Hashable | None = None
    """Blocks with an equal design apply the same operations, so they are traced only once.

    Such a block takes a list of tensors, of which only the first needs a gradient. It changes no
    variable, adds no loss and has no loop, and each of its random layers draws at most once.
    """


class GraphBlock(NamedTuple):
    """A block that is all the calls between two tensors of a functional model."""

    start: keras.KerasTensor
    end: keras.KerasTensor


class Routes(NamedTuple):
    """Where a mixture of experts shows how it has routed each token, for its balance loss."""

    layer: keras.Layer
    """Its last features are sums over the blocks: each expert's probability, then its picks."""
    experts: int
    experts_per_token: int
    balance_weight: float
    """The published weight of the loss."""


@dataclass(frozen=True, kw_only=True)
class Structure:
    blocks: Sequence[LayerBlock | GraphBlock] = ()
    """The blocks in the order in which they run. They do not overlap."""
    head: keras.Layer | None = None
    """The linear layer whose outputs are the model's: a `Dense`, or a `ReversibleEmbedding` that
    is called with `reverse=True`."""
    ignores_padding: bool = False
    """Whether the outputs are the same however much padding follows a text."""
    is_causal: bool = False
    """Whether a token's states follow from the tokens up to it alone. Each block is then a model
    with one attention, and takes tensors of batch × tokens × features."""
    routes: Routes | None = None


def declare(model: keras.Model, structure: Structure) -> keras.Model:
    """Attach `structure` to `model`, and return the model. A saved model does not keep it."""
    # Keras's own `__setattr__` would track the layers a second time, and save them so.
    object.__setattr__(model, _ATTRIBUTE, structure)
    return model


def declared_structure(layer: keras.Layer) -> Structure | None:
    """What `layer` has declared, or None if it has to be searched."""
    return vars(layer).get(_ATTRIBUTE)


def layer_settings(layer: keras.Layer) -> tuple:
    """What may set apart layers of one design after they are built: adapters and their settings."""

    def numbers(one: keras.Layer) -> Hashable:
        public = (item for item in vars(one).items() if not item[0].startswith("_"))
        return frozenset(item for item in public if isinstance(item[1], int | float | None))

    return tuple((type(one), one.compute_dtype, numbers(one)) for one in all_layers(layer))
