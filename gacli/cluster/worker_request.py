"""What a supervisor asks of one worker process."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from gacli.cluster.members import Cluster
from gacli.config.auto_plan import AutoPlan
from gacli.config.schema import Config


class Cancellation(NamedTuple):
    """Why a chief will not train."""

    exit_code: int
    reason: str


@dataclass(frozen=True, kw_only=True)
class WorkerRequest:
    config: Config
    folder: Path | None = None
    """The run's folder, which only the chief has."""
    resumed: bool = False
    auto_plan: AutoPlan | None = None
    """What to try under `accum_steps=auto`, in place of planning."""
    auto_plan_found_on: tuple[int, list[str]] | None = None
    """The replica count and devices on which an earlier run found that plan."""
    cluster: Cluster | None = None
    join_seconds: float | None = None
    """A shorter wait for the other workers than `strategy.join_timeout_seconds`."""
    overrides: tuple[str, ...] | None = None
    """Set on a non-chief that resumes. It joins with `config`, then takes the chief's and these."""
    cancellation: Cancellation | None = None
    """Set on a chief that joins only to broadcast this."""
