"""`strategy.shard_optimizer`: deals the optimizer's state out to the replicas."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import keras
import tensorflow as tf

from gacli.accumulation.shards import Shards, deal
from gacli.accumulation.update import Update
from gacli.compat.optimizer_state import Unallocated, Use, moving_average_of, state_uses
from gacli.compat.variables import as_single_device
from gacli.config.schema import Config
from gacli.errors import UserError
from gacli.messages import readable_size
from gacli.stored import size_in_bytes
from gacli.strategies.context import DistributedContext


def can_shard(dist: DistributedContext) -> bool:
    """Whether replicas can each update other weights. A TPU's cores all run one program."""
    return dist.replicas > 1 and dist.accelerator != "tpu"


def sharded(
    build: Callable[[], Update],
    config: Config,
    dist: DistributedContext,
    notify: Callable[[str], None],
) -> Update:
    """Make `build`'s update, with state that is only ever allocated on its owner.

    `build` builds the optimizer. Call this in the strategy's scope.
    """
    unallocated = Unallocated()
    with unallocated.collecting():
        update = build()
    optimizer, weights = update.optimizer, update.weights

    private = _state_by_weight(optimizer, weights, config.optimizer.target)
    shared = [[weight] for weight in weights]
    # Collecting the EMA takes all workers, but a callback may save the model on one of them alone.
    keeps_whole_ema = update.uses_ema and bool(config.callbacks) and dist.workers > 1
    for index, weight in enumerate(weights):
        if (average := moving_average_of(optimizer, weight)) is not None:
            (shared if keeps_whole_ema else private)[index].append(average)
    # An optimizer without state still has its work to divide.
    sizes = [
        size_in_bytes(state) or size_in_bytes([one])
        for one, state in zip(weights, private, strict=True)
    ]
    owners = {
        id(variable): owner
        for owner, *groups in zip(deal(sizes, dist.replicas), shared, private, strict=True)
        for variable in tf.nest.flatten(groups)
    }
    state = tf.nest.flatten(private)
    first = dist.rank * len(dist.devices)
    local = dict(enumerate(dist.strategy.extended.worker_devices, start=first))
    for variable in state:
        unallocated.keep_on(local.get(owners[id(variable)]), variable)
    unallocated.mirror_the_rest()

    shards = Shards(
        optimizer=optimizer,
        weights=weights,
        shared=tf.nest.flatten(shared),
        state=state,
        owners=owners,
    )
    if not keeps_whole_ema:
        _finalize_on_owners(shards, dist.strategy)
    notify(_describe(shards, dist.replicas))
    return replace(update, shards=shards)


def _state_by_weight(
    optimizer: keras.Optimizer, weights: Sequence[keras.Variable], target: str
) -> list[list[keras.Variable]]:
    """The variables that belong to each weight. The others are the same on every replica."""
    found: list[list[keras.Variable]] = [[] for _ in weights]
    for variable, uses in zip(optimizer.variables, state_uses(optimizer, weights), strict=True):
        users, is_scalar = {use.weight for use in uses}, variable.shape.rank == 0
        if not any(use.writes and use.weight is not None for use in uses):
            if is_scalar or Use(None, writes=True) not in uses:
                continue  # A counter, a rate or a constant.
            fault = "is written outside `update_step`"
        elif len(users) == 1:
            found[next(user for user in users if user is not None)].append(variable)
            continue
        else:
            fault = "is used beyond one weight's `update_step`"
        raise UserError(
            f"The state of the optimizer {target} cannot be dealt out by weight, since its "
            f"variable '{variable.name}' {fault}. Set strategy.shard_optimizer=false."
        )
    return found


def _finalize_on_owners(shards: Shards, strategy: tf.distribute.Strategy) -> None:
    """Make `finalize_variable_values`, which copies the EMA to the weights, a collective."""
    optimizer, stock = shards.optimizer, shards.optimizer.finalize_variable_values

    def on_replica() -> None:
        with as_single_device([*shards.weights, *optimizer.variables], optimizer):
            stock(shards.weights)

    on_all = tf.function(lambda: strategy.run(shards.run, (on_replica,)), autograph=False)

    def finalize(_: Any) -> None:
        on_all()

    vars(optimizer)["finalize_variable_values"] = finalize


def _describe(shards: Shards, replicas: int) -> str:
    largest = max(
        size_in_bytes(one for one in shards.state if shards.owners[id(one)] == replica)
        for replica in range(replicas)
    )
    part, whole = readable_size(largest), readable_size(size_in_bytes(shards.state))
    return f"The optimizer is sharded: no replica keeps more than {part} of its {whole} of state."
