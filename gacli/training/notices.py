"""What the trainer tells the user before the first step and after the last."""

import math
from collections.abc import Sequence

from gacli.assembly.position import Position
from gacli.config.batch import BatchPlan
from gacli.config.keys import unused_key_warnings
from gacli.config.schema import Config
from gacli.data.base import Data
from gacli.messages import counted
from gacli.runs.class_metrics import overall
from gacli.runs.events import Notice
from gacli.training.timers import Timers

# Waiting for input is reported when it takes more than this share of the time.
INPUT_WAIT_LIMIT = 0.2


def opening(
    config: Config, plan: BatchPlan, data: Data, layout_warnings: Sequence[str]
) -> list[Notice]:
    texts = [*data.notices, plan.caveat()]
    if data.train.size < plan.global_batch_size:
        texts.append(
            f"The training data has only {counted(data.train.size, 'example')}, fewer than "
            f"global_batch_size={plan.global_batch_size}, so each epoch is one short step."
        )
    warnings = [*data.warnings, *layout_warnings, *unused_key_warnings(config)]
    return [Notice(text) for text in texts if text] + [Notice(text, True) for text in warnings]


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
