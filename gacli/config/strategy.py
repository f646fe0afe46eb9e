"""The `strategy` group."""

from typing import Literal

from gacli.config.section import Count, Section


class StrategyConfig(Section):
    name: Literal["auto", "one_device", "mirrored", "multi_worker", "tpu"] = "auto"
    """How the replicas are placed."""
    accelerator: Literal["auto", "cpu", "gpu"] = "auto"
    """The kind of device; `auto` takes GPUs where there are any."""
    devices: Literal["auto"] | Count | tuple[int, ...] = "auto"
    """Devices per worker: a count or a list of ids. On a CPU, a count makes logical devices."""
