"""The replicas and workers that train one run together."""

from dataclasses import dataclass
from typing import Any, Literal

import tensorflow as tf

from gacli.runs.events import Notice


@dataclass(frozen=True, kw_only=True)
class Team:
    strategy: tf.distribute.Strategy
    accelerator: Literal["cpu", "gpu", "tpu"]
    devices: tuple[str, ...]
    """This worker's devices, as `result.json` lists them."""
    worker: int = 0
    """This worker's place. It holds the replicas from `worker × len(devices)` on."""
    workers: int = 1
    notices: tuple[Notice, ...] = ()

    @property
    def replicas(self) -> int:
        return self.strategy.num_replicas_in_sync

    @property
    def is_chief(self) -> bool:
        return self.worker == 0

    def gather(self, value: Any) -> list[Any]:
        """Every worker's JSON value, in the workers' order. All workers must call it."""
        return [value]

    def broadcast(self, content: bytes | None) -> bytes:
        """The chief's bytes; the others pass None. All workers must call it."""
        return content or b""
