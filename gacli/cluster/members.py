"""Where the workers are, and which of them this process is."""

import ipaddress
import re
from dataclasses import dataclass, field
from typing import Literal

FIRST_PORT = 15000
LAST_PORT = 65535


@dataclass(frozen=True, kw_only=True)
class Login:
    """How the chief reaches a host. Whatever is None is left to the user's SSH config."""

    username: str | None = None
    port: int | None = None
    key_file: str | None = None
    setup: str | None = field(default=None, repr=False)
    """A shell command that runs first."""
    environment: dict[str, str] = field(default_factory=dict, repr=False)


@dataclass(frozen=True, kw_only=True)
class Member:
    host: str
    port: int
    accelerator: Literal["cpu", "gpu"] | None = None
    devices: tuple[int, ...] | None = None
    """The ids that a resource spec lists. With `accelerator`, they replace the `strategy` keys."""
    gpu_share: tuple[int, int] = (0, 1)
    """This worker's local rank among those that divide the same GPUs, and their count."""
    login: Login | None = None

    @property
    def address(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


@dataclass(frozen=True, kw_only=True)
class Cluster:
    members: tuple[Member, ...]
    """The workers in order of rank, so the chief comes first."""
    source: Literal["TF_CONFIG", "Slurm", "strategy.resource_spec", "strategy.workers"]
    rank: int | None = None
    """This process's rank; None until gacli has started the workers."""

    @property
    def is_external(self) -> bool:
        """Whether something else starts the workers, each with a gacli command of its own."""
        return self.source in ("TF_CONFIG", "Slurm")

    def name(self, rank: int) -> str:
        return f"worker {rank} ({self.members[rank].address})"


def split_address(address: str) -> tuple[str, int | None]:
    """Read `host`, `host:port`, an IPv6 address or `[IPv6]:port`."""
    if match := re.fullmatch(r"(?:\[([^]]+)\]|(\w[\w.-]*))(?::([0-9]{1,9}))?", address, re.ASCII):
        in_brackets, name, port = match.groups()
    else:
        in_brackets, name, port = address, None, None
    try:
        host = name or str(ipaddress.IPv6Address(in_brackets))
    except ValueError:
        raise ValueError(f"'{address}' is not a host or host:port") from None
    if port is not None and not 0 < int(port) <= LAST_PORT:
        raise ValueError(f"the port of '{address}' is not between 1 and {LAST_PORT}")
    return host, int(port) if port else None


def check_addresses(members: tuple[Member, ...]) -> None:
    addresses = [member.address.lower() for member in members]
    if len(set(addresses)) < len(addresses):
        twice = next(address for address in addresses if addresses.count(address) > 1)
        raise ValueError(f"two workers have the address {twice}; give each a port of its own")
    if any(member.port > LAST_PORT for member in members):
        raise ValueError(f"the workers' ports would pass {LAST_PORT}; lower strategy.port")
