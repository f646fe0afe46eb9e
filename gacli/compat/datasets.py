"""What the steps of a `tf.data` pipeline say about its elements. No public API lists them."""

from collections.abc import Iterator

import tensorflow as tf

_BATCHING = {"_BatchDataset", "_ParallelBatchDataset", "_PaddedBatchDataset", "_RebatchDataset"}
_RANDOM = ("RandomUniform", "RandomStandardNormal", "RandomShuffle", "TruncatedNormal")
_ENDING = {"_TakeDataset", "_TakeWhileDataset", "_ZipDataset"}


def has_batch_step(dataset: tf.data.Dataset) -> bool:
    """Whether the pipeline calls `batch` and does not `unbatch` afterwards."""
    return any(type(step).__name__ in _BATCHING for step in _steps(dataset, {"_UnbatchDataset"}))


def has_shuffle_step(dataset: tf.data.Dataset) -> bool:
    """Whether the pipeline calls `shuffle`, which may give each process another order."""
    return any(type(step).__name__ == "_ShuffleDataset" for step in _steps(dataset, set()))


def draws_at_random(dataset: tf.data.Dataset) -> bool:
    """Whether a step calls `tf.random`. Under a global seed, each reading repeats those draws."""
    wrappers = (one for step in _steps(dataset, set()) for one in step._functions())
    graphs = [one.function.graph.as_graph_def() for one in wrappers]
    nodes = [node for graph in graphs for node in graph.node]
    nodes += [node for graph in graphs for body in graph.library.function for node in body.node_def]
    return any(node.op.startswith(_RANDOM) for node in nodes)


def is_endless(dataset: tf.data.Dataset) -> bool:
    """Whether the pipeline repeats for ever. A later `filter` hides that from `cardinality`."""
    steps = _steps(dataset, _ENDING)
    return any(step.cardinality() == tf.data.INFINITE_CARDINALITY for step in steps)


def _steps(dataset: tf.data.Dataset, last: set[str]) -> Iterator[tf.data.Dataset]:
    """Walk from the dataset towards its sources, but not past a step whose class is in `last`."""
    yield dataset
    if type(dataset).__name__ not in last:
        for source in dataset._inputs():
            yield from _steps(source, last)
