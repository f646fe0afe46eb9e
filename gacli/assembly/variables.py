"""The variables of a run, under the names that they have in a checkpoint."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence

import keras
import numpy as np
import tensorflow as tf

from gacli.accumulation.update import Update
from gacli.errors import UserError
from gacli.strategies.context import DistributedContext
from gacli.training.checkpoints import Arrays


class RunVariables:
    """Their names and order are the file format, and are the same on every layout."""

    def __init__(
        self,
        model: keras.Model,
        loss_variables: Sequence[keras.Variable],
        update: Update,
        metrics: Sequence[keras.Metric],
        dist: DistributedContext,
        frozen: Sequence[keras.Variable] = (),
    ) -> None:
        """`frozen` weights are left out, since a resume builds the same ones again."""
        self._dist, left_out = dist, set(map(id, frozen))
        numbered = _numbered("model", model.variables).items()
        self._mirrored = {name: one for name, one in numbered if id(one) not in left_out}
        self._mirrored |= _numbered("loss", loss_variables)
        self._mirrored |= _numbered("optimizer", update.optimizer.variables)
        self._mirrored |= _numbered("loss_scale", update.scale_variables)
        shards = update.shards
        self._holders = (
            {id(one): shards.owners[id(one)] // len(dist.devices) for one in shards.state}
            if shards
            else {}
        )
        """The rank of the only worker that has each variable of a sharded optimizer."""
        self._summed = {
            name: variable
            for metric in metrics
            for name, variable in _numbered(f"metrics/{metric.name}", metric.variables).items()
        }

    def read_metrics(self) -> Arrays:
        """This sums over all replicas, so every worker must call it."""
        return {name: variable.numpy() for name, variable in self._summed.items()}

    def read_weights(self) -> dict[str, tf.Tensor]:
        """Tensors share the variables' memory, where arrays would copy it."""
        here = (pair for pair in self._mirrored.items() if self._is_here(pair[1]))
        return {name: tf.convert_to_tensor(variable.value) for name, variable in here}

    def other_workers_state(self) -> Iterator[Arrays]:
        """What the chief lacks of a sharded optimizer, one worker's part at a time.

        Every worker must iterate over it, but only the chief gets any arrays.
        """
        return map(self._fetch, sorted(set(self._holders.values()) - {0}))

    def _fetch(self, rank: int) -> Arrays:
        dist, arrays = self._dist, {}
        for name, variable in self._mirrored.items():
            if self._holders.get(id(variable)) == rank:
                own = variable.numpy().tobytes() if dist.rank == rank else None
                content = dist.broadcast(own, source=rank)
                if dist.is_chief:
                    dtype = tf.as_dtype(variable.dtype).as_numpy_dtype
                    arrays[name] = np.frombuffer(content, dtype).reshape(variable.shape)
        return arrays

    def _is_here(self, variable: keras.Variable) -> bool:
        return self._holders.get(id(variable), self._dist.rank) == self._dist.rank

    def write(self, arrays: Arrays) -> None:
        others = ("metrics/", "callbacks/", "position")
        saved = {name: a.shape for name, a in arrays.items() if not name.startswith(others)}
        mirrored = self._mirrored
        if "loss/0" in mirrored and "loss/0" not in saved:
            mirrored = _without_loss(mirrored, saved)
        if saved != {name: tuple(variable.shape) for name, variable in mirrored.items()}:
            raise UserError(
                "The model or optimizer does not have the weights that the checkpoint holds. "
                "Put its file or code back as it was, or start a new run."
            )
        for name, variable in mirrored.items():
            if self._is_here(variable):
                variable.assign(arrays[name])
        strategy = self._dist.strategy
        holds_first_replica = strategy.extended.should_checkpoint
        for name, variable in self._summed.items():
            for index, copy in enumerate(strategy.experimental_local_results(variable.value)):
                keeps_total = name in arrays and holds_first_replica and index == 0
                copy.assign(arrays[name] if keeps_total else tf.zeros_like(copy))


def _without_loss(
    variables: dict[str, keras.Variable], saved: dict[str, tuple]
) -> dict[str, keras.Variable]:
    """The variables of a checkpoint that has neither the loss's nor their optimizer state.

    That state follows the model's in each of the optimizer's lists, so the shapes show its places.
    """
    kept = {
        name: v for name, v in variables.items() if not name.startswith(("loss/", "optimizer/"))
    }
    index = 0
    for name, variable in variables.items():
        if name.startswith("optimizer/") and saved.get(f"optimizer/{index}") == variable.shape:
            kept[f"optimizer/{index}"] = variable
            index += 1
    return kept


def _numbered(prefix: str, variables: Sequence[keras.Variable]) -> dict[str, keras.Variable]:
    return {f"{prefix}/{index}": variable for index, variable in enumerate(variables)}


def snapshot(
    variables: Sequence[keras.Variable], strategy: tf.distribute.Strategy
) -> Callable[[], None]:
    """Returns a function that gives each local replica's variables their present values back."""
    copies = [copy for one in variables for copy in strategy.experimental_local_results(one.value)]
    values = [tf.convert_to_tensor(copy) for copy in copies]

    def restore() -> None:
        for copy, value in zip(copies, values, strict=True):
            copy.assign(value)

    return restore


def weights_digest(weights: Iterable[keras.Variable]) -> str:
    hasher = hashlib.sha256()
    for weight in weights:
        hasher.update(weight.numpy().tobytes())
    return hasher.hexdigest()[:16]
