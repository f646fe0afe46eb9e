"""The model wrapper's step for batch norm over the whole window, which runs in stages.

The window keeps its batches until it closes, and then runs the trainer's own step on them.
"""

import shutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from gacli.accumulation.accumulator import Accumulator
from gacli.accumulation.forward import Pass
from gacli.accumulation.methods.staged import Staged
from gacli.accumulation.micro_batches import MicroBatch, Splitter, rows_of
from gacli.accumulation.objective import Term
from gacli.accumulation.patches.batch_norm import WholeBatchNorm
from gacli.accumulation.stages.program import cut, tensors_in, with_tensors
from gacli.accumulation.stages.reductions import Sum
from gacli.accumulation.stages.sizes import measure_stages, peak_size
from gacli.accumulation.stages.store import Store, default_folder, make_store
from gacli.accumulation.step import LossOf, Step
from gacli.accumulation.summary import Summary
from gacli.accumulation.trace import trace_model, with_rows
from gacli.cluster.host import host_memory
from gacli.library.step import WindowedStep

# With more than this share of the host's memory, `auto` stores the activations on disk.
_MOST_OF_HOST = 0.25
# A GPU is taken to have room for this much beside a model that runs on it.
_SMALL_STORE = 2**28


class _Part(NamedTuple):
    """One replica's part of one batch."""

    data: Any
    first_position: Any


class StagedStep(WindowedStep):
    def __init__(self, *arguments: Any, place: str) -> None:
        """`place` is the wrapper's `activation_store`."""
        super().__init__(*arguments)
        self._require_one_process("batch norm over the whole window", "pass batch_norm='ghost'")
        self._place = place
        self._gradients = Accumulator([weight.shape for weight in self._update.weights])
        self._statistics = Accumulator(self.forward.statistics_shapes)
        self._graphs: dict[str, Any] = {}
        self._spec: Any = None
        self._most_examples = 0
        self._logs = self._function(self.forward.compiled.get_metrics_result)
        self.discard()

    @property
    def is_empty(self) -> bool:
        return not self._batches

    def discard(self) -> None:
        self._parts: list[list[_Part]] = [[] for _ in range(self._strategy.num_replicas_in_sync)]
        self._batches = self._examples = 0

    def add(self, data: Any, accum_steps: int) -> dict[str, Any]:
        """Outside `strategy.run`: take a batch, and update if it fills the window."""
        self._slots, self._batches = accum_steps, self._batches + 1
        local = self._strategy.experimental_local_results(data)
        for own, part in zip(self._parts, local, strict=True):
            if rows := int(rows_of(part)):
                own.append(_Part(part, tf.constant(self._examples)))
                self._examples += rows
        if self._batches >= accum_steps:
            self.flush()
        return self._logs()

    def flush(self) -> None:
        parts, self._most_examples = self._parts, max(self._most_examples, self._examples)
        self.discard()
        if not (present := [part for own in parts for part in own]):
            return
        # Every window has the same number of slots, so that a short one needs no other graph.
        filled = [own + [present[0]] * (self._slots - len(own)) for own in parts]
        graph, store = self._graph_for([part.data for part in present])
        try:
            graph(filled, tf.constant(list(map(len, parts))))
        except tf.errors.OpError as error:
            if store and store.failure:
                raise store.failure from error
            raise

    def _graph_for(self, batches: list[Any]) -> Any:
        """The graph of a window of such batches, and its store."""
        specs = [keras.tree.map_structure(self._spec_of, batch) for batch in batches]
        # A loss over the whole batch needs to know its shapes. Else one graph serves all lengths.
        couples = self.forward.losses.couples_examples
        if self._has_fixed_size and len({int(rows_of(batch)) for batch in batches}) > 1:
            raise ValueError(
                "The model reads the size of its batch, so batch norm over the whole window needs "
                "batches of one size. Batch the data with drop_remainder=True."
            )
        specs += [] if couples or self._has_fixed_size or self._spec is None else [self._spec]
        self._spec = spec = reduce(partial(keras.tree.map_structure, _common_spec), specs)
        key = repr((spec, couples and self._most_examples))
        if key not in self._graphs:
            self._graphs[key] = self._trace_window(spec, batches[0])
        return self._graphs[key]

    def _spec_of(self, part: Any) -> tf.TypeSpec | None:
        spec = None if part is None else tf.type_spec_from_value(part)
        return spec if self._has_fixed_size else with_rows(None, spec)

    def _store_for(self, batch: Any) -> Store | None:
        x, _, _ = keras.utils.unpack_x_y_sample_weight(batch)
        stored = measure_stages(self.forward, self._trace.cuttable_norms, x).stored
        each = peak_size(stored, ()) * self._slots
        place, total = self._place, each * len(self._parts)
        if place == "auto":
            is_large = tf.config.get_visible_devices("GPU") and each > _SMALL_STORE
            in_memory = "host" if is_large else "device"
            place = "disk" if total > _MOST_OF_HOST * host_memory() else in_memory
        room = shutil.disk_usage(default_folder()).free if place == "disk" else host_memory()
        if total > room:
            raise ValueError(
                f"Batch norm over the whole window stores {total / 1e9:,.1f} GB, and there is room "
                f"for {room / 1e9:,.1f}. Pass activation_store='disk' with $TMPDIR on a disk that "
                "has room, or batch_norm='ghost'."
            )
        return make_store(place)

    def _trace_window(self, spec: Any, sample: Any) -> Any:
        rows = tf.nest.flatten(spec)[0].shape[0]
        with self._strategy.scope():
            trace = trace_model(self.forward, spec, rows)
        if set(trace.cuttable_norms) != set(self._trace.cuttable_norms):  # That one was eager.
            raise ValueError(
                "The whole window cannot reach batch norm that is called in a loop, a conditional "
                "or a tf.function. Call it directly, or pass batch_norm='keep'."
            )
        forward = self.forward.with_layout(WholeBatchNorm(trace.cuttable_norms))
        store = self._store_for(sample)
        share_size = self._most_examples
        step = _WindowStep(
            forward=forward,
            method=_WindowMethod(store, log=self._log_whole_loss),
            update=self._update,
            trace=trace,
            splitter=_WindowSplitter(
                share_size=share_size,
                micro_batch_size=share_size if self._slots == 1 else 0,
                jit=bool(forward.compiled.jit_compile),
            ),
            accumulator=self._gradients,
            statistics=self._statistics,
            metrics=[],
            prepare=lambda batch, training: batch,
            log=self._log_batch,
        )

        def on_replica(parts: list[list[_Part]], numbers: tf.Tensor) -> None:
            context = tf.distribute.get_replica_context()
            replica = int(tf.get_static_value(context.replica_id_in_sync_group))
            with step.on_this_replica():
                iterations = tf.cast(self._update.optimizer.iterations, tf.int64)
            share: Any = _WindowShare(parts[replica], numbers[replica], iterations)
            step(share)

        slot = _Part(spec, tf.TensorSpec((), tf.int32))
        run = tf.function(lambda *window: self._strategy.run(on_replica, window), autograph=False)
        signature = [[slot] * self._slots] * len(self._parts), tf.TensorSpec([None], tf.int32)
        return run.get_concrete_function(*signature), store

    def _log_batch(self, batch: MicroBatch, result: Pass) -> None:
        model, terms = self.forward.compiled, result.terms
        model.compute_metrics(batch.x, batch.y, result.predictions, batch.sample_weight)
        if not self.forward.losses.couples_examples:
            loss = tf.add_n([term.over(term.count) for term in terms])
            self._log_loss(loss, terms, batch.examples)

    def _log_whole_loss(self, loss: tf.Tensor, whole: Summary) -> None:
        losses = self.forward.losses
        terms = losses.whole_terms(whole) if len(losses.objects) > 1 else []
        self._log_loss(loss, terms, tf.cast(tf.size(whole.positions), tf.float32))


def _common_spec(one: tf.TypeSpec | None, other: tf.TypeSpec | None) -> tf.TypeSpec | None:
    return None if one is None else one.most_specific_common_supertype([other])


class _WindowShare:
    """A replica's parts of a window's batches, which may differ in shape, by their index."""

    cuts = None

    def __init__(self, parts: list[_Part], number: tf.Tensor, step: tf.Tensor) -> None:
        self._like, self.number, self.step = parts[0], number, step
        self._arrays = []
        for tensors in zip(*map(tensors_in, parts), strict=True):
            shape, dtype = tensors[0].shape, tensors[0].dtype
            array = tf.TensorArray(dtype, len(parts), infer_shape=False, element_shape=shape)
            for index, tensor in enumerate(tensors):
                array = array.write(index, tensor)
            self._arrays.append(array)

    def take(self, index: tf.Tensor) -> MicroBatch:
        arrays = iter(self._arrays)
        data, first = with_tensors(self._like, lambda _: next(arrays).read(index))
        x, y, weight = keras.utils.unpack_x_y_sample_weight(data)
        return MicroBatch(x, y, weight, self.step, first + tf.range(rows_of(data)))

    def padded(self, start: tf.Tensor, size: int) -> MicroBatch:
        return self.take(start)


class _WindowSplitter(Splitter):
    def micro_batches(self, share: Any, static: bool = False) -> tf.Tensor:
        return share.number

    def take(self, share: Any, index: tf.Tensor, static: bool = False) -> MicroBatch:
        return share.take(index)


@dataclass(frozen=True, kw_only=True)
class _WindowStep(Step):
    log: Callable[[MicroBatch, Pass], None]

    def update_metrics(self, batch: MicroBatch, result: Pass) -> None:
        self.log(batch, result)


@dataclass(frozen=True, kw_only=True)
class _WindowMethod(Staged):
    log: Callable[[tf.Tensor, Summary], None]

    def loss_of_examples(self, step: Step, share: Any) -> LossOf:
        """Count the targets at one more cut, since the batches' shapes are not known in advance."""

        def loss(terms: list[Term], batch: MicroBatch) -> tf.Tensor:
            counts = cut(tf.stack([term.count for term in terms]), Sum())
            return tf.add_n([term.over(counts[index]) for index, term in enumerate(terms)])

        return loss

    def observe(self, loss: tf.Tensor, whole: Summary) -> None:
        self.log(loss, whole)
