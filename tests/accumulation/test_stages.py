"""The parts of the stage engine that need no model: moments, sizes and the stores."""

import os

import ml_dtypes
import numpy as np
import pytest
import tensorflow as tf

from gacli.accumulation.stages.reductions import merged_moments
from gacli.accumulation.stages.sizes import Stored, leanest_segments, peak_size
from gacli.accumulation.stages.store import make_store


@pytest.mark.parametrize("seed", range(20))
def test_merged_moments_are_those_of_the_union(seed):
    random = np.random.default_rng(seed)
    values = random.normal(10.0 ** random.integers(5), 1, (random.integers(1, 40), 3))
    groups = np.split(values, np.sort(random.integers(0, len(values) + 1, 4)))
    rows = [
        [np.full(3, len(one)), one.mean(0), one.var(0)] if len(one) else np.zeros((3, 3))
        for one in groups
    ]
    expected = [np.full(3, len(values)), values.mean(0), values.var(0)]
    np.testing.assert_allclose(merged_moments(tf.constant(np.array(rows))), expected, atol=1e-9)


def test_keeping_some_cuts_of_a_chain_stores_about_twice_the_root_of_their_number():
    chain = [Stored(1, level, level + 1) for level in range(100)]
    assert peak_size(chain, ()) == 100 + 2
    assert peak_size(chain, leanest_segments(chain)) <= 2 * 10 + 2


@pytest.mark.parametrize("place", ["host", "disk"])
def test_a_store_gives_back_what_it_was_given_in_any_order(place, tmp_path):
    random, store, held = np.random.default_rng(0), make_store(place, tmp_path), {}
    for key in range(300):
        shape = random.integers(0, 4, random.integers(1, 4))
        dtype = (np.float32, np.float16, ml_dtypes.bfloat16)[key % 3]
        held[key] = random.normal(size=shape).astype(dtype).T
        store.put(key, held[key])
        for other in random.choice(list(held), min(len(held), 2), replace=False).tolist():
            found = store.get(other, is_last := random.random() < 0.45)
            assert found.dtype == held[other].dtype
            np.testing.assert_array_equal(found, held.pop(other) if is_last else held[other])


def test_the_disk_reuses_what_values_of_other_sizes_have_freed(tmp_path):
    store = make_store("disk", tmp_path)
    store.put("kept", np.zeros(10, np.float32))
    for size in (100, 50, 25, 200):
        keys = range(400 // size)
        for key in keys:
            store.put(key, np.zeros(size, np.float32))
        for key in keys:
            store.get(key, is_last=True)
    assert os.fstat(store._file.fileno()).st_size == 4 * 410
