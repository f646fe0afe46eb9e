"""`noise_scale=true`: whether a run can estimate it, the running estimate, and what it means."""

from gacli.accumulation.forward import Forward
from gacli.accumulation.noise import NoiseMeter
from gacli.accumulation.update import Update
from gacli.assembly.position import Position
from gacli.config.batch import BatchPlan
from gacli.config.schema import Config
from gacli.errors import UserError
from gacli.messages import counted


def noise_meter(
    config: Config, plan: BatchPlan, forward: Forward, update: Update
) -> NoiseMeter | None:
    if not config.noise_scale:
        return None
    if forward.losses.couples_examples:
        raise UserError(
            "noise_scale=true needs a loss that is a mean over examples, and this one is taken "
            "over the whole batch, so it changes with the batch's size. Remove noise_scale."
        )
    if plan.micro_batch_size >= plan.global_batch_size:
        raise UserError(
            "noise_scale=true compares the gradients of a step's micro-batches, and this layout "
            "has only one. Set accum_steps to 2 or more, such as 8; the weights will be the same."
        )
    return NoiseMeter(update)


def noise_verdict(config: Config, position: Position) -> str:
    """One sentence for the end of the run."""
    scale, batch = position.noise_scale, config.global_batch_size
    if not position.noise_variance:
        return "The gradient noise scale is unknown: no step had two micro-batches that differed."
    if scale is None:
        return (
            "The gradient noise scale is too large for this run to measure, so "
            f"global_batch_size={batch} is not larger than it needs to be."
        )
    about = counted(max(int(float(f"{scale:.2g}")), 1), "example")
    opening = f"The gradient noise scale is about {about}, so global_batch_size={batch} is"
    if batch and batch > scale:
        return (
            f"{opening} larger than it needs to be: a smaller batch would learn as much from "
            "fewer examples, in more steps."
        )
    return f"{opening} not larger than it needs to be."
