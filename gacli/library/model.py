"""The wrapper in which the model owns the accumulators."""

import random
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

import keras
import numpy as np
import tensorflow as tf
from keras.optimizers import LossScaleOptimizer

from gacli.accumulation.arguments import one_of, positive_float, positive_int
from gacli.accumulation.forward import BatchNormMode
from gacli.accumulation.objective import LossScope
from gacli.compat.strategy import move_optimizer, scope_of, strategy_of_weights
from gacli.compat.wrapper import ModelWrapper, as_tensors
from gacli.library.in_stages import StagedStep
from gacli.library.one_pass import OnePassStep
from gacli.library.optimizer import (
    GradientAccumulateOptimizer,
    refuse_own_accumulation,
)
from gacli.library.planning import loss_scopes, make_step
from gacli.library.two_pass import TwoPassStep


@dataclass
class _Training:
    """What a compiled wrapper builds on its first batch. Keras does not track what is in here."""

    step: OnePassStep | TwoPassStep | StagedStep | None = None
    keras_function: Callable[[Iterator[Any]], dict[str, Any]] | None = None
    """Keras's own train function, which calls `train_step`."""
    settings: tuple = ()
    structures: set[str] = field(default_factory=set)
    """The structures of the batches that `step` is known to suit."""
    iterator: Callable[[], Any] = lambda: None
    """A weak reference to the latest iterator, whose batches all have one structure."""


@keras.saving.register_keras_serializable("gacli")
class GradientAccumulateModel(ModelWrapper):
    """A model that makes one update from every `accum_steps` batches.

    The update is the one that a single batch of all their examples would give: short batches,
    masks and sample weights are weighted exactly, and `fit` applies an epoch's short last
    window before it validates. Between updates, the weights and the optimizer do not change.
    Dropout and noise depend on an example's position in the window, and not on the split.

    Give either `inputs` and `outputs`, or `model`; `wrap` is short for the latter. The plain
    model is `.model`.

    Args:
        accum_steps: Batches per update.
        mixed_precision: Scale the loss dynamically. `compile` does so under `mixed_float16` anyway.
        use_agc: Apply `adaptive_clip_grad`, with `clip_factor` and `eps`, to each update.
        experimental_distributed_support: Ignored, since distribution always works.
        batch_norm: What every `BatchNormalization` normalises by: the whole window ("batch"),
            groups of `group_size` examples ("ghost"), its stored statistics ("freeze"), or each
            batch ("keep").
        activation_store: Where activations wait while batch norm takes the window's moments:
            "device", "host", "disk" or "auto".
        seed: For dropout and noise. By default it follows `keras.utils.set_random_seed`.
        loss_scope: "example" says that the losses are sums or means over examples, which take one
            pass. "batch" gives them the whole window's outputs at once, which is right for any
            loss and takes two passes. "auto" probes each loss on the first batch.
        allow_drift: Train a model whose weights depend on the split, because a layer mixes
            examples, keeps state or draws its own random numbers. Otherwise it is refused.
    """

    def __init__(
        self,
        accum_steps: int = 1,
        mixed_precision: bool = False,
        use_agc: bool = False,
        clip_factor: float = 0.01,
        eps: float = 1e-3,
        experimental_distributed_support: bool = False,
        inputs: Any = None,
        outputs: Any = None,
        *,
        model: keras.Model | None = None,
        batch_norm: BatchNormMode = "batch",
        group_size: int = 16,
        seed: int | None = None,
        loss_scope: Literal["auto"] | LossScope = "auto",
        allow_drift: bool = False,
        activation_store: str = "auto",
        **kwargs: Any,
    ) -> None:
        model = _plain_model(model, inputs, outputs)
        _refuse_own_step(type(self), GradientAccumulateModel)
        with scope_of(strategy_of_weights(model.weights) or model.distribute_strategy):
            super().__init__(model, **kwargs)
        self.accum_steps = positive_int("accum_steps", accum_steps)
        self.mixed_precision = mixed_precision
        self.use_agc = use_agc
        self.clip_factor = positive_float("clip_factor", clip_factor)
        self.eps = positive_float("eps", eps)
        self.batch_norm = one_of("batch_norm", batch_norm, get_args(BatchNormMode))
        self.group_size = positive_int("group_size", group_size)
        self.seed = random.getrandbits(32) if seed is None else seed
        self.loss_scope = one_of("loss_scope", loss_scope, ("auto", *get_args(LossScope)))
        self.allow_drift = allow_drift
        places = "auto", "device", "host", "disk"
        self.activation_store = one_of("activation_store", activation_store, places)
        self._training = _Training()

    @classmethod
    def wrap(
        cls, model: keras.Model, accum_steps: int = 1, **options: Any
    ) -> "GradientAccumulateModel":
        """Wrap a functional, sequential or subclassed model. The two share their weights."""
        return cls(accum_steps, model=model, **options)

    @property
    def resolved_loss_scope(self) -> LossScope | None:
        """The scope in use: "batch" if any loss has that one, and None until the first batch."""
        if self._training.step is None:
            return None
        return "batch" if self._training.step.forward.losses.couples_examples else "example"

    def compile(self, optimizer: Any = "rmsprop", *args: Any, **kwargs: Any) -> None:
        self.flush()
        with scope_of(self.distribute_strategy):
            optimizer = keras.optimizers.get(optimizer)
            if optimizer is not None:
                _refuse_second_accumulation(optimizer)
                if self.mixed_precision and not isinstance(optimizer, LossScaleOptimizer):
                    optimizer = LossScaleOptimizer(optimizer)
                move_optimizer(optimizer, tf.distribute.get_strategy())
            super().compile(optimizer, *args, **kwargs)
        self._training = _Training()

    def fit(
        self,
        x: Any = None,
        y: Any = None,
        batch_size: int | None = None,
        epochs: int = 1,
        verbose: Any = "auto",
        callbacks: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> keras.callbacks.History:
        closer = _CloseWindow(self)
        if isinstance(callbacks, keras.callbacks.CallbackList):
            others = (one for one in callbacks.callbacks if not isinstance(one, _CloseWindow))
            callbacks.callbacks[:] = [closer, *others]
        else:
            callbacks = [closer, *keras.tree.flatten(callbacks or [])]
        try:
            return super().fit(x, y, batch_size, epochs, verbose, callbacks, *args, **kwargs)
        except BaseException:
            self._discard_window()  # Its batches would shift every window of the next `fit`.
            raise

    def flush(self) -> None:
        """Update from a window that is not yet full. `fit` does so at the end of each epoch."""
        if self._training.step is not None:
            self._training.step.flush()

    def load_own_variables(self, store: Any) -> None:
        super().load_own_variables(store)
        self._discard_window()  # Its gradients belong to the old weights.

    def make_train_function(self, force: bool = False) -> None:
        if force:
            self.flush()
            self._training = _Training()
        if force or self.train_function is None:  # type: ignore[has-type]
            self.train_function = self._train_on_next

    @tf.autograph.experimental.do_not_convert
    def train_step(self, data: Any) -> dict[str, Any]:
        data = as_tensors(data)
        if self._training.step is None:  # The caller is a custom loop, and not `fit`.
            tf.distribute.get_replica_context().merge_call(lambda _: self._prepare_for(data))
        if isinstance(self._training.step, StagedStep):
            raise ValueError(
                "Batch norm over the whole window needs all its batches, so `train_step` cannot "
                "run it. Call `fit` or `train_on_batch`, or pass batch_norm='ghost' or 'keep'."
            )
        if not isinstance(self._training.step, OnePassStep):
            raise ValueError(
                "A loss over the whole batch takes two passes, which `train_step` cannot run. "
                "Call `fit` or `train_on_batch`. If it is a mean over examples, pass "
                "loss_scope='example'."
            )
        return self._training.step.add(data, self.accum_steps)

    def _train_on_next(self, iterator: Iterator[Any]) -> dict[str, Any]:
        """The train function. It looks at each iterator's first batch before Keras traces it."""
        training = self._training
        if training.iterator() is not iterator or isinstance(
            training.step, TwoPassStep | StagedStep
        ):
            batches = self._next_batches(iterator)
            if training.iterator() is not iterator:
                self._prepare_for(
                    self.distribute_strategy.experimental_local_results(batches[0])[0]
                )
                training.iterator = weakref.ref(iterator)
            if isinstance(training.step, TwoPassStep | StagedStep):
                return [training.step.add(batch, self.accum_steps) for batch in batches][-1]
            iterator = iter(batches)
        assert training.keras_function is not None
        return training.keras_function(iterator)

    def _prepare_for(self, batch: Any) -> None:
        """Make a step for batches like this one, unless the present step suits them."""
        training = self._training
        # Keras's graphs keep the weights that were trainable when they were traced.
        trainable = list(map(id, self.trainable_weights)) if self.run_eagerly else None
        settings = self.accum_steps, trainable
        structure = repr(
            keras.tree.map_structure(
                lambda part: None if part is None else len(part.shape),
                keras.utils.unpack_x_y_sample_weight(batch),
            )
        )
        if settings == training.settings and structure in training.structures:
            return
        self._build_from_batch(batch)
        scopes, step = loss_scopes(self, batch), training.step
        same_scopes = isinstance(step, OnePassStep) and scopes == step.forward.losses.scopes
        if not (same_scopes and settings == training.settings):
            if step is not None and not step.is_empty:
                raise ValueError(
                    "`accum_steps`, the trainable weights or the batches' structure (such as "
                    "whether they have sample weights) changed within a window. Call `flush` first."
                )
            training.step, training.structures = make_step(self, batch, scopes), set()
            training.settings, training.keras_function = settings, self._keras_train_function()
        training.structures.add(structure)

    def _discard_window(self) -> None:
        if self._training.step is not None:
            self._training.step.discard()

    def get_config(self) -> dict[str, Any]:
        names = (
            "accum_steps mixed_precision use_agc clip_factor eps batch_norm group_size seed "
            "loss_scope allow_drift activation_store name"
        )
        config = {name: getattr(self, name) for name in names.split()}
        return config | {"model": keras.saving.serialize_keras_object(self.model)}

    @classmethod
    def from_config(
        cls, config: dict[str, Any], custom_objects: Any = None
    ) -> "GradientAccumulateModel":
        model = keras.saving.deserialize_keras_object(config["model"], custom_objects)
        return cls(**config | {"model": model})


# An .h5 file names the model's class without its package.
keras.saving.get_custom_objects().setdefault("GradientAccumulateModel", GradientAccumulateModel)


class _CloseWindow(keras.callbacks.Callback):
    """The first callback, so that validation and the others see the epoch's last update."""

    def __init__(self, wrapper: GradientAccumulateModel) -> None:
        super().__init__()
        self._wrapper = wrapper
        self._figures: dict[str, Any] = {}

    def on_test_begin(self, logs: Any = None) -> None:
        self._close()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._close()
        if logs is not None:
            logs.update({name: value for name, value in self._figures.items() if name in logs})
        self._figures = {}

    def _close(self) -> None:
        """Some steps know the last window's figures only now, after `fit` has taken its logs."""
        self._wrapper.flush()
        if not (isinstance(self._wrapper._training.step, OnePassStep) or self._figures):
            results = self._wrapper.get_metrics_result().items()
            self._figures = {name: np.asarray(value).tolist() for name, value in results}


def _plain_model(model: Any, inputs: Any, outputs: Any) -> keras.Model:
    if model is None and inputs is not None and outputs is not None:
        # `Sequential.inputs` and `.outputs` are lists even when they hold one tensor.
        single = [
            ends[0] if isinstance(ends, list) and len(ends) == 1 else ends
            for ends in (inputs, outputs)
        ]
        return keras.Model(*single)
    if not isinstance(model, keras.Model) or inputs is not None or outputs is not None:
        raise ValueError("Give either a Keras `model`, or both `inputs` and `outputs`.")
    _refuse_own_step(type(model), keras.Model)
    return model


def _refuse_own_step(kind: type, base: type) -> None:
    for method in ("train_step", "compute_loss"):
        if getattr(kind, method) is not getattr(base, method):
            raise ValueError(
                f"`model` ({kind.__name__}) has its own `{method}`, which this wrapper would "
                "bypass. Compile it with GradientAccumulateOptimizer instead."
            )


def _refuse_second_accumulation(optimizer: keras.Optimizer) -> None:
    inner = getattr(optimizer, "inner_optimizer", optimizer)
    if any(isinstance(one, GradientAccumulateOptimizer) for one in (optimizer, inner)):
        raise ValueError("`optimizer` accumulates too. Use one of the two wrappers, not both.")
    refuse_own_accumulation(inner)
