"""Seeded properties of the batch plan and of the order of examples."""

import numpy as np
import pytest

from gacli.config.batch import BatchPlan, plan_batches
from gacli.errors import UserError
from gacli.pipeline.example_order import ExampleOrder, permutation
from tests.harness import configure


def plans(count):
    draw = np.random.default_rng(0).integers
    for _ in range(count):
        batch = int(draw(1, 300))
        yield BatchPlan(
            global_batch_size=batch,
            replicas=int(draw(1, 9)),
            accum_steps=int(draw(1, batch + 1)),
            group_size=int(draw(1, 20)) if draw(2) else 1,
        )


def test_a_plan_holds_the_batch_in_whole_groups_and_the_least_memory():
    for plan in plans(2000):
        size, group = plan.micro_batch_size, plan.group_size
        assert plan.micro_batches <= plan.accum_steps
        assert plan.replicas * plan.micro_batches * size >= plan.global_batch_size
        assert not plan.is_split or size % group == 0
        assert plan.replicas * plan.accum_steps * (size - group) < plan.global_batch_size
        all_are_used = plan.global_batch_size > (plan.replicas - 1) * group
        assert (plan.caveat() is None) == (all_are_used and plan.micro_batches == plan.accum_steps)


def test_finer_plans_halve_down_to_one_group():
    for plan in plans(500):
        while finer := plan.finer():
            assert plan.micro_batch_size / 4 < finer.micro_batch_size < plan.micro_batch_size
            plan = finer
        assert plan.micro_batch_size <= plan.group_size


def test_every_layout_reads_each_epochs_permutation_once_and_in_order():
    draw = np.random.default_rng(1).integers
    for plan in plans(300):
        size, epoch = int(draw(1, 700)), int(draw(3))
        steps = plan.steps_per_epoch(size)
        order = ExampleOrder(size=size, plan=plan, steps_per_epoch=steps, seed=7)
        batches = np.split(
            permutation(size, 7, epoch), range(plan.global_batch_size, size, plan.global_batch_size)
        )
        for step, batch in enumerate(batches, start=epoch * steps):
            shares = [order.indices(step, replica) for replica in range(plan.replicas)]
            assert np.concatenate(shares).tolist() == batch.tolist()
            # A share's first position is taken to be its replica's number times the share size.
            assert all(len(share) == plan.share_size for share in list(filter(len, shares))[:-1])
            assert order.examples_in(step) == len(batch)


def test_permutations_are_fair_and_never_change():
    assert permutation(8, seed=0, epoch=0).tolist() == [0, 3, 5, 7, 6, 2, 1, 4]
    orders = np.array([permutation(6, seed, epoch) for seed in range(60) for epoch in range(100)])
    assert (np.sort(orders) == np.arange(6)).all()
    by_place = (orders[..., None] == np.arange(6)).sum(axis=0)
    assert np.abs(by_place - 1000).max() < 5 * np.sqrt(1000)
    assert len(np.unique(orders, axis=0)) > 710  # Of 720.


def plan_for(keys, replicas):
    return plan_batches(
        configure(["dataset=fashion_mnist_small", "model=mlp", *keys.split()]), replicas
    )


@pytest.mark.parametrize(
    ("keys", "replicas", "sentence"),
    [
        ("accum_steps=8", 2, "256 examples per step = 2 replicas × 8 micro-batches × 16"),
        ("micro_batch_size=32", 2, "256 examples per step = 2 replicas × 4 micro-batches × 32"),
        (
            "micro_batch_size=32 accum_steps=8",
            1,
            "256 examples per step = 1 replica × 8 micro-batches × 32",
        ),
        (
            "global_batch_size=250 accum_steps=8",
            2,
            "250 examples per step = 2 replicas × 8 micro-batches × at most 16",
        ),
        (
            "global_batch_size=null micro_batch_size=64 accum_steps=10",
            2,
            "1,280 examples per step = 2 replicas × 10 micro-batches × 64",
        ),
        (
            "micro_batch_size=40 batch_norm.mode=ghost",
            1,
            "256 examples per step = 1 replica × 8 micro-batches × 32",
        ),
    ],
)
def test_two_batch_keys_give_the_third(keys, replicas, sentence):
    assert plan_for(keys, replicas).describe() == sentence


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ("micro_batch_size=64 accum_steps=10", "disagree"),
        ("global_batch_size=null accum_steps=10", "set both"),
        ("accum_steps=257", "more than global_batch_size"),
        ("accumulation=none accum_steps=2", "cannot split"),
        ("accumulation=none micro_batch_size=100", "cannot split"),
        ("micro_batch_size=8 batch_norm.mode=ghost", "cannot hold a ghost group"),
    ],
)
def test_batch_keys_that_cannot_hold_are_refused(keys, cause):
    with pytest.raises(UserError, match=cause):
        plan_for(keys, 1)
