"""Batch arithmetic: how one step's examples are shared out. No other module divides a batch."""

from dataclasses import dataclass, replace

from gacli.config.schema import Config
from gacli.errors import UserError
from gacli.messages import counted


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


@dataclass(frozen=True, kw_only=True)
class BatchPlan:
    """Replicas take consecutive shares of the batch, and run them as consecutive micro-batches.

    Where sizes do not divide, the last share and each share's last micro-batch are short.
    """

    global_batch_size: int
    replicas: int
    accum_steps: int
    group_size: int = 1
    """Shares and micro-batches hold whole groups of this many examples."""
    micro_batch_tokens: int | None = None
    example_tokens: int | None = None
    """Of an example of text with all its padding, once the data is open."""

    @property
    def groups_per_share(self) -> int:
        return ceil_div(ceil_div(self.global_batch_size, self.group_size), self.replicas)

    @property
    def share_size(self) -> int:
        return min(self.groups_per_share * self.group_size, self.global_batch_size)

    @property
    def most_examples(self) -> int:
        """In a micro-batch, however short they are."""
        groups = ceil_div(self.groups_per_share, self.accum_steps)
        return min(groups * self.group_size, self.share_size)

    @property
    def micro_batch_size(self) -> int:
        """For examples that have all their padding."""
        if not (self.micro_batch_tokens and self.example_tokens):
            return self.most_examples
        groups = max(self.micro_batch_tokens // (self.example_tokens * self.group_size), 1)
        return min(groups * self.group_size, self.most_examples)

    @property
    def micro_batches(self) -> int:
        """How many of a full share's `accum_steps` micro-batches hold examples."""
        return ceil_div(self.share_size, self.micro_batch_size)

    @property
    def is_split(self) -> bool:
        return self.micro_batch_size < self.global_batch_size

    def finer(self) -> "BatchPlan | None":
        """The plan with micro-batches of about half the size, if they can shrink at all."""
        if self.micro_batches >= self.groups_per_share:
            return None
        groups = ceil_div(ceil_div(self.groups_per_share, self.accum_steps), 2)
        return replace(self, accum_steps=ceil_div(self.groups_per_share, groups))

    def steps_per_epoch(self, examples: int, drop_remainder: bool = False) -> int:
        if not drop_remainder:
            return ceil_div(examples, self.global_batch_size)
        if examples < self.global_batch_size:
            raise UserError(
                f"The training data has {counted(examples, 'example')}, fewer than "
                f"global_batch_size={self.global_batch_size}, so dataset.drop_remainder=true "
                "leaves no step. Lower the batch size or set dataset.drop_remainder=false."
            )
        return examples // self.global_batch_size

    def describe(self) -> str:
        exact = self.replicas * self.micro_batches * self.micro_batch_size == self.global_batch_size
        return (
            f"{counted(self.global_batch_size, 'example')} per step = "
            f"{counted(self.replicas, 'replica')} × {counted(self.micro_batches, 'micro-batch')} × "
            f"{'' if exact else 'at most '}{self.micro_batch_size:,}"
        )

    def caveat(self) -> str | None:
        """Say why fewer replicas or micro-batches have examples than were asked for."""
        if (used := ceil_div(self.global_batch_size, self.group_size)) < self.replicas:
            groups = f" in groups of batch_norm.group_size={self.group_size}"
            return (
                f"global_batch_size={self.global_batch_size}{groups * (self.group_size > 1)} "
                f"leaves {self.replicas - used:,} of the {self.replicas:,} replicas with no "
                "examples. Use fewer devices or workers, or a larger batch."
            )
        if self.micro_batches >= self.accum_steps:
            return None
        whole = f" in whole groups of batch_norm.group_size={self.group_size}"
        return (
            f"accum_steps={self.accum_steps} gives micro-batches of {self.micro_batch_size}"
            f"{whole if self.group_size > 1 else ''}, and a replica's {self.share_size} fill "
            f"only {self.micro_batches} of them."
        )


def plan_batches(config: Config, replicas: int) -> BatchPlan:
    """Derive the third of the batch keys from the other two. `accum_steps=auto` splits it later."""
    batch, micro, group = (
        config.global_batch_size,
        config.micro_batch_size,
        config.examples_per_group,
    )
    asked = None if config.accum_steps == "auto" else config.accum_steps
    if batch is None:
        if micro is None or asked is None:
            raise UserError(
                "global_batch_size=null multiplies micro_batch_size by accum_steps, "
                "so set both to numbers."
            )
        batch = micro * asked * replicas
        if batch >= 2**31:
            raise UserError(
                f"micro_batch_size × accum_steps × replicas gives {batch:,} examples per step, "
                f"and the limit is {2**31 - 1:,}. Lower them."
            )
    if asked is not None and asked > batch:
        raise UserError(
            f"accum_steps={asked} is more than global_batch_size={batch}, and a micro-batch "
            "needs an example. Lower accum_steps or raise global_batch_size."
        )
    plan = BatchPlan(
        global_batch_size=batch,
        replicas=replicas,
        accum_steps=asked or 1,
        group_size=group,
        micro_batch_tokens=config.micro_batch_tokens,
    )
    if micro is not None:
        plan = _fit_micro_batch(plan, micro, derive=asked is None)
    if config.accumulation.name == "none" and (
        plan.accum_steps > 1 or config.accum_steps == "auto" or plan.micro_batch_tokens
    ):
        raise UserError(
            "accumulation=none cannot split a step into micro-batches. Use accumulation=model, "
            "or leave accum_steps, micro_batch_size and micro_batch_tokens unset."
        )
    return plan


def on_one_device(batch: int, micro_batch_size: int) -> BatchPlan:
    """The plan for a model that only runs, in micro-batches of at most this size."""
    accum_steps = ceil_div(batch, micro_batch_size)
    return BatchPlan(global_batch_size=batch, replicas=1, accum_steps=accum_steps)


def _fit_micro_batch(plan: BatchPlan, micro: int, derive: bool) -> BatchPlan:
    if micro >= plan.share_size:
        needed = 1
    elif micro >= plan.group_size:
        needed = ceil_div(plan.groups_per_share, micro // plan.group_size)
    else:
        raise UserError(
            f"micro_batch_size={micro} cannot hold a ghost group of batch_norm.group_size="
            f"{plan.group_size}. Raise micro_batch_size or lower batch_norm.group_size."
        )
    if derive:
        return replace(plan, accum_steps=needed)
    if needed != plan.accum_steps and plan.micro_batch_size != micro:
        raise UserError(
            f"global_batch_size={plan.global_batch_size}, accum_steps={plan.accum_steps} and "
            f"micro_batch_size={micro} disagree: {plan.describe()}. Set only two of them; "
            "global_batch_size=null multiplies the other two."
        )
    return plan
