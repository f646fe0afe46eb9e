"""What the trainer tells the user before the first step and after the last."""

import math
from collections.abc import Mapping, Sequence

from gacli.assembly.position import Position
from gacli.config.keys import unused_key_warnings
from gacli.config.metric_names import overall
from gacli.config.schema import Config
from gacli.data.base import Data
from gacli.layout.plan import Layout
from gacli.messages import counted
from gacli.runs.events import Notice
from gacli.training.timers import Timers

# Waiting for input is reported when it takes more than this share of the time.
INPUT_WAIT_LIMIT = 0.2


def opening(
    config: Config, data: Data, layout: Layout, rate: str | None, drift: Sequence[str]
) -> list[Notice]:
    """`rate` is the sentence about the learning rate, and `drift` the layout's warnings."""
    texts, batch = [*data.notices, *layout.notices, rate], layout.batches.global_batch_size
    if data.train.size < batch:
        texts.append(
            f"The training data has only {counted(data.train.size, 'example')}, fewer than "
            f"global_batch_size={batch}, so each epoch is one short step."
        )
    warnings = [*data.warnings, *drift, *unused_key_warnings(config)]
    return [Notice(text) for text in texts if text] + [Notice(text, True) for text in warnings]


def figures(metrics: Mapping[str, float]) -> str:
    return "  ".join(f"{name} {metrics[name]:.4g}" for name in overall(metrics))


def closing(position: Position, timers: Timers) -> list[Notice]:
    texts = []
    if position.stopped_early:
        texts.append(f"Stopped early at step {position.step:,}: {position.stopped_early}.")
    if position.skipped_steps:
        texts.append(
            f"Skipped {counted(position.skipped_steps, 'step')}, for float16 overflow or for lack "
            "of an unmasked target; metrics.jsonl says which."
        )
    waiting = timers.input_wait_share or 0
    if waiting > INPUT_WAIT_LIMIT and timers.training_seconds > 1:
        texts.append(
            f"Training waited for input {waiting:.0%} of the time. Set dataset.cache=true if the "
            "data fits in memory, store smaller images, or give the run more CPU cores."
        )
    notices = [Notice(text) for text in texts]
    metrics = position.metrics  # A class that never occurs has no figure, which is no fault.
    if names := [name for name in overall(metrics) if not math.isfinite(metrics[name])]:
        text = f"The last value of {', '.join(names)} is not finite; result.json has null for it."
        notices.append(Notice(text, warning=True))
    return notices


def noise_verdict(config: Config, position: Position) -> str:
    """Say what the gradient noise scale means for the size of the batch."""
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
