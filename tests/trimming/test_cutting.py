"""Seeded properties of dealing and cutting a step, and of the draws in a trimmed micro-batch."""

from dataclasses import replace

import numpy as np
import pytest
import tensorflow as tf

from gacli.accumulation.layers.rng import ExampleRng
from gacli.accumulation.trimming import Trim
from gacli.config.batch import BatchPlan
from gacli.pipeline.cutting import MOST_LENGTHS, Cutter, deal
from gacli.pipeline.example_order import ExampleOrder


def order_of(size, **sizes):
    plan = BatchPlan(**sizes)
    return ExampleOrder(size=size, plan=plan, steps_per_epoch=plan.steps_per_epoch(size), seed=0)


def uneven(generator, *shape, most=300):
    return np.minimum(generator.lognormal(3.5, 1, shape).astype(int) + 1, most)


@pytest.mark.parametrize("seed", range(24))
def test_each_text_is_in_one_micro_batch_that_holds_it_within_the_limits(seed):
    generator = np.random.default_rng(seed)
    size, batch, replicas, splits, texts = generator.integers(1, [200, 90, 6, 7, 4]).tolist()
    sorts, by_text, few_shapes = seed % 4 > 0, seed % 4 == 3, seed % 8 > 3
    tokens = [None, 300 * texts, 2000][seed % 3]
    order = order_of(
        size,
        global_batch_size=batch,
        replicas=replicas,
        accum_steps=splits,
        micro_batch_tokens=tokens,
        example_tokens=300 * texts,
    )
    lengths = uneven(generator, size, texts)
    cutter = Cutter(lengths=lengths, sorts=sorts, by_text=by_text, overhead=50)
    cutter = cutter.with_few_shapes(replace(order, total_steps=10_000)) if few_shapes else cutter
    for step in {0, order.steps_per_epoch - 1, order.steps_per_epoch}:
        shares = cutter.shares(order, step)
        positions = np.concatenate([share.positions for share in shares])
        assert sorted(positions) == list(range(order.examples_in(step)))
        assert sorts or list(positions) == sorted(positions)
        for share in shares:
            own = lengths[order.at(step, share.positions)]
            rows = own.ravel() if by_text else own.max(axis=1)
            room = [shape.length for shape in share.shapes for _ in range(shape.rows)]
            assert len(own) <= order.plan.share_size
            assert sorted(share.order) == list(range(len(rows))) == list(range(len(room)))
            assert (rows[share.order] <= room).all()
            for shape in share.shapes:
                assert 0 < shape.rows * cutter.texts_per_row <= order.plan.most_examples * texts
                assert cutter.tokens([shape]) <= (tokens or np.inf)


def test_little_padding_is_left_and_xla_gets_few_shapes():
    lengths = uneven(np.random.default_rng(0), 256 * 40, 1)
    order = order_of(len(lengths), global_batch_size=256, replicas=1, accum_steps=1)
    exact = Cutter(lengths=lengths, sorts=True, by_text=False, overhead=128)
    assert len(exact.with_few_shapes(replace(order, total_steps=1)).ladder) <= 2
    for_xla = exact.with_few_shapes(replace(order, total_steps=10_000))
    # Untrimmed, 82% of the tokens are padding.
    for cutter, most_padding in ((exact, 0.15), (for_xla, 0.35)):
        shapes = [shape for step in range(40) for shape in cutter.shares(order, step)[0].shapes]
        assert 1 - lengths.sum() / cutter.tokens(shapes) < most_padding
    assert len(set(shapes)) <= MOST_LENGTHS


def test_replicas_get_nearly_equal_tokens_where_consecutive_shares_would_not():
    costs = np.sort(uneven(np.random.default_rng(0), 67))
    loads = [costs[positions].sum() for positions in deal(costs, 4)]
    assert max(loads) < 1.05 * costs.sum() / 4


def test_a_trimmed_text_draws_the_corner_of_what_its_padded_example_draws():
    step, positions = tf.constant(3, tf.int64), tf.constant([4, 9])
    padded = ExampleRng(0, "a", step, positions).bits([2 * 3, 2, 7, 7]).numpy()
    length = tf.constant(5)
    together = ExampleRng(0, "a", step, positions, Trim(length, 7))
    np.testing.assert_array_equal(together.bits([6, 2, length, length]), padded[..., :5, :5])
    apart = ExampleRng(0, "a", step, tf.constant([9, 4]), Trim(length, 7, 3, tf.constant([1, 2])))
    np.testing.assert_array_equal(apart.bits([2, 2, length, length]), padded[[4, 2], :, :5, :5])
