"""Estimates a run's memory, and chooses the split for `accum_steps=auto`."""

import math
from dataclasses import dataclass
from functools import cache
from typing import Literal

import tensorflow as tf

from gacli.accumulation.activations import Activations, activation_bytes
from gacli.accumulation.patches.recompute import Recompute
from gacli.accumulation.streaming import freed_bytes
from gacli.accumulation.trimming import Trimming
from gacli.cluster.host import host_memory
from gacli.compat import cuda
from gacli.config.auto_plan import AutoPlan, MemoryEstimate, Planner, leanest
from gacli.config.batch import BatchPlan
from gacli.config.schema import Config
from gacli.data.base import Data
from gacli.layout.sharding import can_shard
from gacli.layout.traced import TracedModel
from gacli.layout.xla import choose_xla
from gacli.messages import readable_size
from gacli.stored import size_in_bytes
from gacli.strategies.context import DistributedContext

# The rest is for the estimate's error, kernels' workspace and fragmentation.
PLANNED_SHARE = 0.85
AMPLE_SHARE = 0.25
# On a CPU, a micro-batch of texts is no faster for being larger than both of these.
ENOUGH_TOKENS, ENOUGH_BYTES = 512, 2**26
# A chunk's logits, their softmax and their gradient, in float32.
BYTES_PER_LOGIT = 3 * 4
# A streamed block's input and its output's gradient, for this micro-batch and the next.
STATES_IN_FLIGHT = 4


@dataclass(frozen=True)
class AutoChoice:
    plan: AutoPlan
    next_plan: AutoPlan | None
    """What to try if memory runs out."""
    notice: str
    may_not_fit: bool
    """False if the estimate leaves so much room that no rehearsal is needed."""


@dataclass(frozen=True)
class MemoryPlanner:
    config: Config
    dist: DistributedContext
    data: Data
    traced: TracedModel
    trimming: Trimming | None
    splits_freely: bool
    """Whether a split changes no weight, and needs no stages."""

    def choose(
        self, batches: BatchPlan, given: AutoPlan | None, may_stream: bool = False
    ) -> AutoChoice:
        """`given` comes from an earlier attempt or run. All workers must call it."""
        config, dist = self.config, self.dist
        # The state of a user's own optimizer may not divide by weight.
        shards = can_shard(dist) and config.optimizer.target.startswith("keras.")
        planner = Planner(
            batches=batches,
            examples=max(split.size for split in (self.data.train, self.data.validation) if split),
            longest=self._longest if self.trimming and self.trimming.sorts else None,
            recompute=_allowed(config.recompute, bool(self.traced.recomputable)),
            shard=_allowed(config.strategy.shard_optimizer, shards),
            stream=_allowed(config.stream_weights, may_stream),
        )
        # Only a worker that ran out of memory, or the chief on a resume, has been given a plan.
        if plans := list(filter(None, dist.all_gather(given))):
            plan, forecast, is_tight = leanest(plans), "", True
        else:
            estimate, memory = self.estimate(), self.available()
            own = planner.first(estimate, int(PLANNED_SHARE * memory), self._enough(estimate))
            plan = leanest(dist.all_gather(own))
            needed = estimate.total(planner.size(plan), *plan.savings)
            is_tight = any(dist.all_gather(needed > AMPLE_SHARE * memory))
            forecast = (
                f" A step should take about {readable_size(needed)} of {readable_size(memory)}."
            )
        helps = ["trimmed texts"] * bool(self.trimming)
        if chunk := self.traced.logits_chunk:
            helps.append(f"logits in chunks of {chunk[0]:,}")
        notice = f"accum_steps=auto chose {plan.describe()}"
        notice += f", with {' and '.join(helps)}" if helps else ""
        return AutoChoice(plan, planner.after(plan), f"{notice}.{forecast}", is_tight)

    @property
    def _length(self) -> int:
        """The length of the longest text, as it will run."""
        assert self.data.train.padding
        return (self.trimming and self.trimming.longest) or self.data.train.padding.length

    @property
    def _longest(self) -> int:
        """The tokens of an example whose texts all have that length."""
        assert self.data.train.padding
        return self._length * self.data.train.padding.lengths.shape[1]

    def estimate(self) -> MemoryEstimate:
        forward, rows = self.traced.forward, self.config.examples_per_group
        spec = tf.nest.map_structure(
            lambda s: tf.TensorSpec([rows, *s.shape[1:]], s.dtype), self.traced.spec
        )
        lengths = (self.trimming.full_length, self._length) if self.trimming else None

        @cache  # Each takes a trace, and most runs need only one.
        def activations(recompute: bool) -> Activations:
            traced = self.traced
            recomputed = [Recompute(forward.model, traced.recomputable)] if recompute else []
            patched = forward.with_layout(*traced.shared_traces, *recomputed)
            return activation_bytes(patched, spec, lengths, self._is_fused)

        def example(recompute: bool, stream: bool = False) -> int:
            kept, working = activations(recompute)
            if stream:  # The rest waits in the activation store, which is planned apart.
                kept = STATES_IN_FLIGHT * kept // max(len(self.traced.recomputable), 1)
            return (kept + working) // rows

        trained, copies = size_in_bytes(forward.weights), self._state_copies()
        largest = max(size_in_bytes([weight]) for weight in forward.weights)
        resident = max(size_in_bytes(forward.variables), allocated(self.dist) // self._sharers)
        logits = BYTES_PER_LOGIT * math.prod(self.traced.logits_chunk or [0])
        # A frozen matrix that is held in 16 bits is widened for its product. The head is largest.
        narrow = (one for one in forward.variables if one.dtype in ("bfloat16", "float16"))
        widened = 2 * max((size_in_bytes([one]) for one in narrow), default=0)
        freed = freed_bytes(forward.model)
        return MemoryEstimate(
            # A micro-batch's gradient, and the step's sum, are each as large as what trains.
            fixed=resident + widened + 2 * trained + logits,
            optimizer=copies * trained,
            sharded_optimizer=copies * max(trained // self.dist.replicas, largest),
            example=example,
            streamed=freed and freed + widened,  # A streamed head is widened in parts.
        )

    @property
    def _is_fused(self) -> bool:
        """Whether XLA will compile the step for an accelerator, where that depends on no split."""
        accelerator, model = self.dist.accelerator, self.traced.forward.model
        if accelerator == "cpu":
            return False
        return choose_xla(self.config, accelerator, model, self.traced.trace, 1)[0]

    def _state_copies(self) -> int:
        """How many numbers the optimizer keeps for each weight. Any but SGD counts as Adam."""
        optimizer = self.config.optimizer
        keys = optimizer.arguments
        moments = bool(keys.get("momentum")) if optimizer.target.endswith(".SGD") else 2
        return moments + bool(keys.get("use_ema"))

    def available(self) -> int:
        """The bytes that one replica may use."""
        config, dist = self.config, self.dist
        if config.memory_limit:
            return config.memory_limit // self._sharers
        if dist.accelerator == "gpu":
            sizes = [cuda.gpu_memory(int(device.partition(":")[2])) for device in dist.devices]
            if all(sizes):
                return min(filter(None, sizes))
        # Half is left for Python, the data and other programs.
        return host_memory() // (2 * self._sharers * (config.strategy.workers or 1))

    @property
    def _sharers(self) -> int:
        """How many replicas draw on one allocator, as logical CPU devices do."""
        return len(self.dist.devices) if self.dist.accelerator == "cpu" else 1

    def _enough(self, estimate: MemoryEstimate) -> int | None:
        """The examples beyond which a micro-batch is no faster.

        It is None where a split would cost a second pass, change the weights, or overrule the user.
        """
        config = self.config
        if (
            self.dist.accelerator != "cpu"
            or self.data.train.padding is None
            or self.traced.forward.losses.couples_examples
            or not self.splits_freely
            or config.micro_batch_size
            or config.micro_batch_tokens
        ):
            return None
        by_bytes = ENOUGH_BYTES // max(estimate.example(config.recompute is True, False), 1)
        return max(round(ENOUGH_TOKENS / self._longest), by_bytes, 1)


def allocated(dist: DistributedContext, when: Literal["current", "peak"] = "current") -> int:
    """The bytes on the first device, or 0 if unknown: on a CPU without oneDNN or a limit."""
    try:
        return tf.config.experimental.get_memory_info(f"{dist.accelerator.upper()}:0")[when]
    except ValueError:
        return 0


def _allowed(key: bool | Literal["auto"], is_possible: bool) -> list[bool]:
    if key == "auto":
        return [False, True] if is_possible else [False]
    return [key]
