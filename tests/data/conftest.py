import numpy as np
import pytest
import tensorflow as tf

from gacli import data
from gacli.config.schema.datasets import SCHEMAS
from gacli.config.schema.datasets.python import CustomDatasetConfig
from gacli.data.targets import ClassLabels, NextTokens, Numbers

TARGETS = {target.rpartition(".open_")[2]: target for target in SCHEMAS}
CODECS = {"classification": ClassLabels, "regression": Numbers, "language_model": NextTokens}


@pytest.fixture
def load():
    """`load("csv", path=..., label=...)` opens a built-in source, or any other `_target_`."""

    def load(source, task="classification", seed=0, saved=None, tokenizer=None, **keys):
        target = TARGETS.get(source, source)
        config = SCHEMAS.get(target, CustomDatasetConfig)(_target_=target, **keys)
        task = CODECS[task](task) if isinstance(task, str) else task
        return data.load(config, task=task, seed=seed, saved=saved, tokenizer=tokenizer)

    return load


@pytest.fixture
def fetch():
    """Fetch as training does, inside `tf.data`; by default the whole split."""

    def fetch(split, indices=None):
        indices = np.arange(split.size) if indices is None else np.array(indices, np.int64)
        batches = tf.data.Dataset.from_tensors(indices).map(split.fetch)
        for spec in tf.nest.flatten(batches.element_spec):
            assert not isinstance(spec, tf.TensorSpec) or spec.shape[1:].is_fully_defined()
        return next(batches.as_numpy_iterator())

    return fetch
