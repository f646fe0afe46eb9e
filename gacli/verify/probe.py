"""The callback and optimizer with which `gacli verify` records a run's weights or gradients."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from gacli.accumulation.objective import loss_variables
from gacli.compat.layers import all_layers, compute_in_float64
from gacli.models.lora import Adapter, changing_weights
from gacli.training.trainer import Interrupted

SKETCH_SIZE = 4096


class GradientProbe(keras.Optimizer):
    """Keeps each step's gradient, and leaves the weights where they are."""

    def __init__(self) -> None:
        super().__init__(learning_rate=0.0)

    def build(self, variables: Sequence[keras.Variable]) -> None:
        super().build(variables)
        self.gradients = self.add_optimizer_variables(variables, "gradient")

    def update_step(self, gradient: tf.Tensor, variable: Any, learning_rate: Any) -> None:
        self.assign(self.gradients[self._get_variable_index(variable)], gradient)


class Probe(keras.callbacks.Callback):
    """After `steps` steps, writes its record to the .npz file `path` and ends the run.

    Its keys are `<what>/<index>/<layer>`. With `start_from`, an earlier probe's file, the run
    starts from the weights at which that one ended.
    """

    def __init__(
        self, steps: int, path: str, start_from: str | None = None, in_float64: bool = False
    ) -> None:
        super().__init__()
        self._in_float64 = in_float64
        self._steps, self._path, self._start_from = steps, Path(path), start_from
        self._done = 0
        self._recorded: dict[str, np.ndarray] = {}

    def on_train_begin(self, logs: Any = None) -> None:
        if self._start_from:
            with np.load(self._start_from) as earlier:
                for name, weight in self._named(self._weights).items():
                    weight.assign(earlier[f"end/{name}"])
        if self._path.parent.exists():
            self._record_weights("start")
        if self._in_float64:  # The step is traced only after this hook.
            compute_in_float64(self.model)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        optimizer = getattr(self.model.optimizer, "inner_optimizer", self.model.optimizer)
        if isinstance(optimizer, GradientProbe):
            trained = [variable for variable in self._loss_variables if variable.trainable]
            names = self._named([*self.model.trainable_weights, *trained])
            for name, gradient in zip(names, optimizer.gradients, strict=True):
                self._recorded[f"gradient {self._done}/{name}"] = _sketch(gradient.numpy())
        self._done += 1
        if self._done == self._steps:
            self._write()
            raise Interrupted

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._write()  # The run may be shorter than the probe.

    def _write(self) -> None:
        if not self._path.parent.exists():  # A worker on another host.
            return
        self._record_weights("end")
        scratch = self._path.with_name(f"{os.getpid()}.npz")  # Local workers all write the same.
        np.savez(scratch, allow_pickle=False, steps=np.array(self._done), **self._recorded)
        scratch.replace(self._path)

    def _record_weights(self, moment: str) -> None:
        for name, weight in self._named(self._weights).items():
            # An .npz file cannot hold bfloat16.
            dtype = np.float32 if weight.dtype == "bfloat16" else weight.dtype
            self._recorded[f"{moment}/{name}"] = weight.numpy().astype(dtype, copy=False)

    @property
    def _loss_variables(self) -> list[keras.Variable]:
        return loss_variables(self.model.loss, self.model)

    @property
    def _weights(self) -> list[keras.Variable]:
        return [*changing_weights(self.model), *self._loss_variables]

    def _named(self, weights: Sequence[keras.Variable]) -> dict[str, keras.Variable]:
        owners = {id(variable): "the loss" for variable in self._loss_variables}
        for layer in sorted(all_layers(self.model), key=lambda one: len(all_layers(one))):
            if isinstance(layer, Adapter):  # Its weights go by the layer that it adapts.
                continue
            for weight in layer.weights:
                owners.setdefault(id(weight), layer.name)
        return {f"{index}/{owners[id(weight)]}": weight for index, weight in enumerate(weights)}


def _sketch(array: np.ndarray) -> np.ndarray:
    """Fold a large array under random signs, which keeps norms and distances within about 2%."""
    flat = array.ravel()
    if flat.size <= SKETCH_SIZE:
        return flat
    signs = np.random.default_rng(0).integers(0, 2, flat.size, np.int8) * 2 - 1
    padded = np.pad(flat * signs, (0, -flat.size % SKETCH_SIZE))
    return padded.reshape(-1, SKETCH_SIZE).sum(axis=0, dtype=np.float64)
