"""The `strategy` group."""

from ipaddress import ip_network
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from gacli.config.schema.section import Section
from gacli.config.schema.tags import Layout, Tag

MAX_PER_HOST = 1024
MAX_SECONDS = 10**6  # Waits are counted in milliseconds, in 32 bits.

PerHost = Annotated[int, Field(ge=1, le=MAX_PER_HOST)]
DeviceId = Annotated[int, Field(ge=0, lt=MAX_PER_HOST)]


def _networks(given: Any) -> Any:
    if given == "anyone":
        return given
    networks = tuple(map(str, given if isinstance(given, list | tuple) else [given]))
    for text in networks:
        try:
            ip_network(text, strict=False)
        except ValueError:
            raise ValueError(
                f"'{text}' is not an address or a network. Give a list such as [10.0.0.0/24], or "
                "the word anyone."
            ) from None
    return networks


Networks = Annotated[Literal["anyone"] | tuple[str, ...], BeforeValidator(_networks)]


class StrategyConfig(Section):
    name: Layout[Literal["auto", "one_device", "mirrored", "multi_worker", "tpu"]] = "auto"
    """Where replicas run: `auto`, `one_device`, `mirrored`, `multi_worker` or `tpu`."""
    accelerator: Layout[Literal["auto", "cpu", "gpu"]] = "auto"
    """`cpu`, `gpu`, or `auto`, which takes GPUs where there are any."""
    devices: Layout[Literal["auto"] | PerHost | tuple[DeviceId, ...]] = "auto"
    """Devices per worker: a count or a list of ids. On a CPU, a count makes logical devices."""
    workers: Layout[PerHost | None] = None
    """The number of worker processes to start on this host."""
    resource_spec: Layout[Path | None] = None
    """A file in AutoDist's format that lists hosts and devices."""
    port: Layout[Annotated[int, Field(ge=1, le=65535)] | None] = None
    """The first of the workers' ports, under Slurm or a resource spec."""
    allow_from: Layout[Networks] = ()
    """Further networks that may connect to a worker, or `anyone`."""
    communication: Layout[Literal["auto", "ring", "nccl"]] = "auto"
    """How gradients are summed: `nccl`, `ring`, or `auto`, which is NCCL on GPUs."""
    shard_optimizer: Annotated[Layout[bool | Literal["auto"]], Tag.SAME_ON_ALL_WORKERS] = "auto"
    """Divide the optimizer's state among the replicas."""
    join_timeout_seconds: Layout[Annotated[float, Field(gt=0, le=MAX_SECONDS)]] = 300
    """How long a worker waits for the others to arrive."""
    peer_timeout_seconds: Layout[Annotated[float, Field(ge=2, le=MAX_SECONDS)]] = 30
    """How long a worker may be out of reach."""
    tpu: Layout[str | None] = None
    """A TPU's name or address, or `local` on a TPU VM. By default, the value of `TPU_NAME`."""

    @property
    def device_ids(self) -> tuple[int, ...] | None:
        if self.devices == "auto":
            return None
        return tuple(range(self.devices)) if isinstance(self.devices, int) else self.devices

    @model_validator(mode="after")
    def _check_devices(self) -> Self:
        ids = self.device_ids
        if ids is not None and (not ids or len(set(ids)) < len(ids)):
            raise ValueError(
                f"strategy.devices={list(ids)} must list one id or more, each of them once."
            )
        if ids is not None and len(ids) > 1 and self.name == "one_device":
            raise ValueError(
                f"strategy=one_device cannot use {len(ids)} devices. Use strategy=mirrored, or "
                "set strategy.devices to 1 or to one id, such as [1]."
            )
        return self

    @model_validator(mode="after")
    def _refuse_unused_keys(self) -> Self:
        given = [
            key
            for key, field in StrategyConfig.model_fields.items()
            if key != "name" and getattr(self, key) != field.default
        ]
        cluster = {"workers", "port", "allow_from", "communication"}
        cluster |= {"join_timeout_seconds", "peer_timeout_seconds"}
        unused = {
            "auto": set(),
            "one_device": {"tpu", *cluster},
            "mirrored": {"tpu", *cluster} - {"communication"},
            "multi_worker": {"tpu"},
            "tpu": {"accelerator", "devices", "resource_spec", *cluster},
        }
        name = "tpu" if self.name == "auto" and self.tpu else self.name
        for key in given:
            if key in unused[name]:
                raise ValueError(
                    f"strategy.{key} does nothing on strategy={name}. Remove it, or choose "
                    "another strategy."
                )
            if self.resource_spec and key in ("accelerator", "devices", "workers"):
                raise ValueError(
                    f"strategy.resource_spec already lists the hosts and devices, so remove "
                    f"strategy.{key}, or set strategy.resource_spec=null."
                )
        if self.workers and self.port:
            raise ValueError("strategy.workers takes free ports, so remove strategy.port.")
        return self
