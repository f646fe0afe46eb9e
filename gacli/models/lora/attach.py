"""Freezes a model and gives it adapters."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from gacli.compat.layers import all_layers, saved_as_trainable
from gacli.compat.saving import saving_through_disk
from gacli.compat.variables import swapped
from gacli.config.schema.lora import LoraConfig
from gacli.messages import counted
from gacli.models.lora import peft, targets
from gacli.models.lora.adapter import Adapter, Factoring, Linear, LinearAdapter


@dataclass(frozen=True, kw_only=True)
class Lora:
    model: keras.Model
    adapters: dict[str, LinearAdapter]
    """By the name of the layer that each belongs to."""
    dropout: float
    targets: list[str]
    """The same layers in few words, for PEFT's `target_modules`."""
    frozen_norms: list[keras.Layer]

    @property
    def weights(self) -> dict[str, keras.Variable]:
        """All that sets the model apart from its base: the adapters, and a head that trains."""
        named = {f"a/{name}": adapter.a for name, adapter in self.adapters.items()}
        named |= {f"b/{name}": adapter.b for name, adapter in self.adapters.items()}
        adapters = set(map(id, named.values()))
        head = [weight for weight in self.model.trainable_weights if id(weight) not in adapters]
        return named | {f"head/{index}": weight for index, weight in enumerate(head)}

    def keep_start(self) -> None:
        """Keep frozen copies of the adapters as they are now, for `as_reference`."""
        for adapter in self.adapters.values():
            adapter.keep_start()

    def as_reference(self) -> AbstractContextManager[None]:
        """Within the block, the model is what `keep_start` kept, or else the base model."""
        return self.setting(is_on=False)

    @contextmanager
    def setting(self, **attributes: Any) -> Iterator[None]:
        """Set `is_on` or `drops` on every adapter, within the block."""
        with ExitStack() as stack:
            for adapter in self.adapters.values():
                for name, value in attributes.items():
                    stack.enter_context(swapped(adapter, name, value))
            yield

    @contextmanager
    def saving(self) -> Iterator[None]:
        """The file gets no trace of the freezing, and is not first built in memory."""
        with saved_as_trainable(self.frozen_norms), saving_through_disk():
            yield

    def describe(self) -> str:
        trained, every = (
            sum(math.prod(weight.shape) for weight in weights)
            for weights in (self.model.trainable_weights, self.model.weights)
        )
        ranks = " or ".join(map(str, sorted({one.rank for one in self.adapters.values()})))
        head = ", and the whole head" if "head/0" in self.weights else ""
        return (
            f"LoRA trains adapters of rank {ranks} on {counted(len(self.adapters), 'layer')}"
            f"{head}: {trained:,} of {every:,} weights ({trained / every:.1%})."
        )


def add_adapters(model: keras.Model, config: LoraConfig, *, seed: int, trains_head: bool) -> Lora:
    """With `trains_head`, a head that has no adapter trains in full."""
    layers, head = targets.linear_layers(model), targets.find_head(model)
    places = {name: place for place, name in enumerate(layers)}
    if config.path:
        shapes = {name: Factoring.of(layer).matrix_shape for name, layer in layers.items()}
        starts, dropout = peft.read_adapter(config, shapes)
    else:
        names, dropout = targets.choose(layers, config.targets, head), config.dropout or 0
        starts = {name: _drawn(layers[name], config, [seed, places[name]]) for name in names}

    head_trains = trains_head and head and not any(layers[name] is head for name in starts)
    kept = set(map(id, head.weights)) if head and head_trains else set()
    # Weights are frozen one by one, since a frozen layer would be saved as such.
    for weight in model.trainable_weights:
        weight.trainable = id(weight) in kept
    norms = [
        layer
        for layer in all_layers(model)
        if isinstance(layer, keras.layers.BatchNormalization) and layer.trainable
    ]
    for norm in norms:
        norm.trainable = False

    adapters = {}
    for name, start in starts.items():
        adapters[name] = LinearAdapter(layers[name], *start, dropout, places[name])
        adapters[name].attach()
    endings = sorted({name.rpartition(".")[2] for name in adapters})
    are_enough = sum(name.rpartition(".")[2] in endings for name in layers) == len(adapters)
    return Lora(
        model=model,
        adapters=adapters,
        dropout=dropout,
        targets=endings if are_enough else list(adapters),
        frozen_norms=norms,
    )


def changing_weights(model: keras.Model) -> list[keras.Variable]:
    """The model's weights, less any frozen base under adapters."""
    has_adapters = any(isinstance(layer, Adapter) for layer in all_layers(model))
    return model.trainable_weights if has_adapters else model.weights


def _drawn(layer: Linear, config: LoraConfig, seed: list[int]) -> peft.Matrices:
    """As in PEFT, A starts as the weight of a PyTorch `Linear` does, and B at zero."""
    assert config.rank
    rows, columns = Factoring.of(layer).matrix_shape
    a = np.random.default_rng(seed).uniform(-1, 1, (rows, config.rank)) / math.sqrt(rows)
    return peft.Matrices(a, np.zeros((config.rank, columns)), config.alpha or config.rank)
