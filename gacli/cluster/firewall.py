"""Lets only the cluster's members connect to a worker's port.

TensorFlow listens on every interface, and runs any graph that it is sent. Linux lets the owner of a
socket attach a packet filter to it without privileges, and accepted connections inherit the filter.
"""

import ctypes
import errno
import os
import select
import socket
import struct
import sys
import threading
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from ipaddress import IPv4Network, IPv6Network, collapse_addresses, ip_address, ip_network
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from gacli.errors import UserError

Network = IPv4Network | IPv6Network

LOOPBACK = (ip_network("127.0.0.0/8"), ip_network("::1"))
SECONDS_BETWEEN_LOOKUPS = 1

# From <asm-generic/socket.h> and <linux/filter.h>. Python's `socket` has no names for them.
SO_ATTACH_FILTER, SO_ATTACH_REUSEPORT_CBPF = 26, 51
LOAD_WORD, LOAD_BYTE, LOAD_SCRATCH, STORE_SCRATCH = 0x20, 0x30, 0x60, 0x02
AND, SHIFT_RIGHT, JUMP, JUMP_IF_EQUAL, RETURN = 0x54, 0x74, 0x05, 0x15, 0x06
IP_HEADER = -0x100000 & 0xFFFFFFFF
ALL_BITS = 0xFFFFFFFF
# Where the source address lies in the header of each version of IP.
SOURCE_OFFSET = {4: 12, 6: 8}


class Instruction(NamedTuple):
    """One instruction of classic BPF. A jump counts the instructions that it skips."""

    code: int
    operand: int
    if_true: int = 0
    if_false: int = 0


DROP, ACCEPT = Instruction(RETURN, 0), Instruction(RETURN, ALL_BITS)


class Firewall:
    """Admits loopback, the addresses of `hosts` and `networks` to `port`, and drops the rest."""

    def __init__(self, port: int, hosts: Iterable[str], networks: Sequence[Network] = ()) -> None:
        self._port, self._networks = port, (*LOOPBACK, *networks)
        self._addresses: dict[str, set[Network]] = {host: set() for host in hosts}
        self._listeners: list[socket.socket] = []
        self._all_arrived = threading.Event()

    @contextmanager
    def starting_server(self) -> Iterator[None]:
        """Guard the server that the block starts, from before its first packet.

        Raises an `OSError` if the port is taken.
        """
        if not _filters_work():
            raise _unguarded("this system cannot filter a socket's packets")
        self._look_up()
        # The server shares the port with placeholders, which take every packet until it is guarded.
        with ExitStack() as stack, mock.patch.dict(os.environ, TF_GRPC_REUSE_PORT="true"):
            placeholders = {os.fstat(one.fileno()).st_ino for one in _hold(self._port, stack)}
            try:
                yield
            finally:  # A process that fails lives on for a moment, and its server with it.
                self._listeners = list(_listeners_on(self._port, other_than=placeholders))
                for listener in self._listeners:
                    _attach(listener, [DROP])
            if not self._listeners:
                raise _unguarded("TensorFlow's socket was not found in /proc/self/fd")
            try:
                self._apply()
            except OSError as error:
                raise _unguarded(f"the filter of their addresses was refused ({error})") from error
            for listener in self._listeners:  # Otherwise another job could share the port too.
                listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, False)
        threading.Thread(target=self._follow_names, daemon=True).start()

    def stop_looking_up(self) -> None:
        """Call it once every worker has connected."""
        self._all_arrived.set()

    def _follow_names(self) -> None:
        """Under Kubernetes and Compose, a name resolves only once its container has started."""
        seconds = float(SECONDS_BETWEEN_LOOKUPS)
        while not self._all_arrived.wait(seconds):
            if self._look_up():
                with suppress(OSError):  # The old filter stays, and the wait for workers times out.
                    self._apply()
            seconds = min(1.2 * seconds, 10)

    def _look_up(self) -> bool:
        """Resolve every host, and return whether any address has changed."""
        before = self._addresses
        with ThreadPoolExecutor(16) as threads:
            found = zip(before, threads.map(addresses_of, before), strict=True)
            self._addresses = {host: addresses or before[host] for host, addresses in found}
        return self._addresses != before

    def _apply(self) -> None:
        program = filter_program(set(self._networks).union(*self._addresses.values()))
        for listener in self._listeners:
            _attach(listener, program)


def addresses_of(host: str) -> set[Network]:
    """Every address of a host, and none if its name does not resolve."""
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return set()
    addresses = (ip_address(str(entry[4][0]).partition("%")[0]) for entry in found)
    return {ip_network(getattr(one, "ipv4_mapped", None) or one) for one in addresses}


def unlisted_source(peer: str, hosts: Iterable[str]) -> str | None:
    """The address from which this host reaches `peer`, if it is that of none of `hosts`."""
    for target in addresses_of(peer):
        family = socket.AF_INET if target.version == 4 else socket.AF_INET6
        with suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect((str(target.network_address), 1))  # It picks a route, and sends nothing.
            source = ip_address(probe.getsockname()[0].partition("%")[0])
            listed = (ip_network(source) in addresses_of(host) for host in hosts)
            if not source.is_loopback and not any(listed):
                return str(source)
    return None


def filter_program(networks: Iterable[Network]) -> list[Instruction]:
    """A filter that accepts the packets whose source lies in one of `networks`."""
    networks = list(networks)
    ipv4 = _match_source(4, collapse_addresses(n for n in networks if isinstance(n, IPv4Network)))
    ipv6 = _match_source(6, collapse_addresses(n for n in networks if isinstance(n, IPv6Network)))
    # A dual-stack socket gets both kinds of packet. A conditional jump is too short to skip `ipv4`.
    return [
        Instruction(LOAD_BYTE, IP_HEADER),
        Instruction(SHIFT_RIGHT, 4),
        Instruction(JUMP_IF_EQUAL, 4, if_true=1),
        Instruction(JUMP, len(ipv4)),
        *ipv4,
        *ipv6,
    ]


def _match_source(version: int, networks: Iterable[Network]) -> list[Instruction]:
    """Copy the source address to scratch words, and compare it with each network in turn."""
    program = []
    for word in range(1 if version == 4 else 4):
        offset = IP_HEADER + SOURCE_OFFSET[version] + 4 * word
        program += [Instruction(LOAD_WORD, offset), Instruction(STORE_SCRATCH, word)]
    for network in networks:
        words = zip(
            _words(network.network_address.packed), _words(network.netmask.packed), strict=True
        )
        rule = [ACCEPT]
        for word, (bits, mask) in enumerate(words):  # Each test skips the rest of the rule.
            rule[:0] = [
                Instruction(LOAD_SCRATCH, word),
                *([Instruction(AND, mask)] if mask != ALL_BITS else []),
                Instruction(JUMP_IF_EQUAL, bits, if_false=len(rule)),
            ]
        program += rule
    return [*program, DROP]


def _words(packed: bytes) -> tuple[int, ...]:
    return struct.unpack(f"!{len(packed) // 4}I", packed)


def _attach(
    listener: socket.socket, program: Sequence[Instruction], option: int = SO_ATTACH_FILTER
) -> None:
    code = ctypes.create_string_buffer(
        b"".join(struct.pack("HBBI", i.code, i.if_true, i.if_false, i.operand) for i in program)
    )
    header = struct.pack("HP", len(program), ctypes.addressof(code))
    listener.setsockopt(socket.SOL_SOCKET, option, header)


def _hold(port: int, stack: ExitStack) -> list[socket.socket]:
    """Listen on the port with a socket of each family, which takes every packet and drops it."""
    families = [socket.AF_INET, *([socket.AF_INET6] if socket.has_dualstack_ipv6() else [])]
    placeholders = [stack.enter_context(socket.socket(family)) for family in families]
    for placeholder in placeholders:
        if placeholder.family == socket.AF_INET6:
            placeholder.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, False)
        placeholder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
        _attach(placeholder, [DROP])
        placeholder.bind(("", port))  # Without SO_REUSEPORT yet, so that it fails on a taken port.
    for placeholder in placeholders:
        placeholder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, True)
        placeholder.listen()
        # This program chooses among the sockets that share the port, and the first is number 0.
        _attach(placeholder, [Instruction(RETURN, 0)], SO_ATTACH_REUSEPORT_CBPF)
    return placeholders


def _listeners_on(port: int, other_than: set[int]) -> Iterator[socket.socket]:
    """Duplicates of this process's sockets that listen on the port, less those of some inodes."""
    seen = set(other_than)
    for link in Path("/proc/self/fd").glob("*"):
        with suppress(OSError), ExitStack() as stack:  # Other threads open and close files.
            if not link.is_socket() or link.stat().st_ino in seen:
                continue
            seen.add(link.stat().st_ino)
            found = stack.enter_context(socket.socket(fileno=os.dup(int(link.name))))
            if (
                found.family in (socket.AF_INET, socket.AF_INET6)
                and found.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
                and found.getsockname()[1] == port
            ):
                stack.pop_all()
                yield found


def _filters_work() -> bool:
    """Try one on loopback, since a sandbox's kernel may take a filter and ignore it."""
    if sys.platform != "linux":
        return False
    with suppress(OSError), socket.socket() as listener, socket.socket() as client:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, True)
        _attach(listener, [DROP])
        listener.bind(("127.0.0.1", 0))
        listener.listen()
        _attach(listener, [Instruction(RETURN, 0)], SO_ATTACH_REUSEPORT_CBPF)
        client.setblocking(False)
        is_pending = client.connect_ex(listener.getsockname()) == errno.EINPROGRESS
        connections = select.poll()
        connections.register(listener, select.POLLIN)
        return is_pending and not connections.poll(20)
    return False


def _unguarded(cause: str) -> UserError:
    return UserError(
        f"Cannot restrict this worker's port to the other workers: {cause}. Whoever reaches the "
        "port could run code as you. Behind a firewall of your own, set "
        "strategy.allow_from=anyone."
    )
