"""Who can connect to a worker's port, between network namespaces that the tests make."""

import ctypes
import os
import random
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from ipaddress import ip_address, ip_network
from pathlib import Path

import pytest

from gacli.cluster import firewall
from gacli.cluster.firewall import Firewall, unlisted_source
from gacli.config.compose import compose
from gacli.errors import UserError
from tests.launch.processes import GACLI, finish, running, wait_for_mishap, wait_until
from tests.launch.recipe import drift, mishap

PORT = 15000
CLONE_NEWNET = 0x40000000
SERVER = {4: "10.0.0.1", 6: "fd00::1"}


class Host:
    """Runs functions in a thread that has entered one of the namespaces."""

    def __init__(self, prefix, stack):
        self.prefix, self._thread = prefix, stack.enter_context(ThreadPoolExecutor(1))
        with Path("/run/netns", prefix[-1]).open() as namespace:
            assert self(ctypes.CDLL(None).setns, namespace.fileno(), CLONE_NEWNET) == 0

    def __call__(self, function, *arguments):
        return self._thread.submit(function, *arguments).result()

    def ip(self, *commands):
        command = [*self.prefix, self.prefix[0], "-batch", "-"]
        subprocess.run(command, input="\n".join(commands), text=True, check=True)

    def admitted(self, sources, port=PORT):
        """The addresses of this host from which a connection to the first host succeeds."""

        def connects(source):
            target = "127.0.0.1" if source == "127.0.0.1" else SERVER[ip_address(source).version]
            try:
                socket.create_connection((target, port), 0.05, (source, 0)).close()
            except TimeoutError:
                return False
            return True

        return [source for source in sources if self(connects, source)]


@pytest.fixture
def hosts(two_hosts):
    """The second has several addresses of both families."""
    with ExitStack() as stack:
        first, second = (Host(prefix, stack) for prefix in two_hosts)
        first.ip("address add fd00::1/8 dev cable nodad", "route add default dev cable")
        second.ip(
            "address add 10.0.0.3/24 dev cable",
            *(f"address add fd00::{number}/8 dev cable nodad" for number in (2, 3)),
        )
        # The first packets of a new link wait for their neighbour to be found.
        with first(listen) as server:
            for address in SERVER.values():
                second(socket.create_connection, (address, server.getsockname()[1]), 20).close()
        yield first, second


def listen(port=0, dual_stack=True):
    """As gRPC does."""
    return socket.create_server(
        ("", port),
        family=socket.AF_INET6 if dual_stack else socket.AF_INET,
        dualstack_ipv6=dual_stack,
        reuse_port="TF_GRPC_REUSE_PORT" in os.environ,
    )


def guarded(guard, dual_stack=True, meanwhile=lambda: None):
    with guard.starting_server():
        server = listen(PORT, dual_stack)
        meanwhile()
    guard.stop_looking_up()
    return server


@pytest.mark.parametrize("dual_stack", [True, False])
def test_only_members_connect_and_nobody_before_the_filter_is_on(hosts, dual_stack):
    first, second = hosts
    sources = ["10.0.0.2", "10.0.0.3", *(["fd00::2", "fd00::3"] if dual_stack else [])]

    def nobody_connects():
        assert second.admitted(sources * 3) == []

    guard = Firewall(PORT, ["::ffff:10.0.0.2", "fd00::3"])
    with first(guarded, guard, dual_stack, nobody_connects):
        assert second.admitted(sources) == ["10.0.0.2", "fd00::3"][: 1 + dual_stack]
        assert first.admitted(["127.0.0.1"]) == ["127.0.0.1"]
        with pytest.raises(OSError, match="in use"):
            first(guarded, Firewall(PORT, []))


def test_the_filter_admits_what_ipaddress_finds_in_its_networks(hosts):
    first, second = hosts
    draw, networks, sources = random.Random(0), [], []
    for base, bits in (("10.0.0.0", 32), ("fd00::", 128)):
        for _ in range(6):
            source = ip_address(base) + draw.getrandbits(bits - 8)
            prefix = draw.randint(17, bits)
            networks.append(ip_network((source, prefix), strict=False))
            # One bit off: the last that counts.
            sources += [source, type(source)(int(source) ^ 1 << bits - prefix)]
    second.ip(*(f"address add {one} dev cable {'nodad' * (one.version == 6)}" for one in sources))
    many = [f"172.16.{number // 100}.{2 * (number % 100)}" for number in range(300)]
    with first(guarded, Firewall(PORT, many, networks)):
        expected = [str(one) for one in sources if any(one in network for network in networks)]
        assert second.admitted(map(str, sources)) == expected and len(expected) == 12


def test_a_name_that_resolves_late_or_moves_is_followed(hosts, monkeypatch):
    first, second = hosts
    names, sources = {"pod": set()}, ["10.0.0.2", "10.0.0.3"]
    monkeypatch.setattr(firewall, "addresses_of", names.get)
    monkeypatch.setattr(firewall, "SECONDS_BETWEEN_LOOKUPS", 0.01)
    guard = Firewall(PORT, names)

    def start():
        with guard.starting_server():
            return listen(PORT)

    with first(start), ExitStack() as stack:
        stack.callback(guard.stop_looking_up)
        assert second.admitted(sources) == []
        for source in sources:
            names["pod"] = {ip_network(source)}
            wait_until(lambda source=source: second.admitted(sources) == [source], seconds=30)


def test_a_host_finds_that_it_connects_from_an_unlisted_address(hosts):
    second = hosts[1]
    assert second(unlisted_source, "10.0.0.1", ["10.0.0.1", "10.0.0.3"]) == "10.0.0.2"
    assert second(unlisted_source, "10.0.0.1", ["10.0.0.1", "10.0.0.2"]) is None


@pytest.mark.parametrize("system", ["another", "one that ignores filters"])
def test_no_server_starts_where_it_cannot_be_guarded(monkeypatch, system):
    if system == "another":
        monkeypatch.setattr("sys.platform", "darwin")
    else:
        monkeypatch.setattr(firewall, "_attach", lambda *_: None)
    with pytest.raises(UserError, match="allow_from=anyone"), Firewall(0, []).starting_server():
        pytest.fail("the server started")


def test_allow_from_takes_networks_or_anyone():
    def allowed(text):
        return compose([f"strategy.allow_from={text}"]).strategy.allow_from

    assert allowed("[10.0.0.0/24,fd00::1]") == ("10.0.0.0/24", "fd00::1")
    assert (allowed("10.0.0.7"), allowed("anyone")) == (("10.0.0.7",), "anyone")
    with pytest.raises(UserError, match="'all' is not an address"):
        allowed("all")


@pytest.mark.slow
def test_local_workers_ports_are_closed_to_other_hosts(hosts, tiny, reference, tmp_path):
    first, second = hosts
    keys = ["strategy.workers=2", "strategy.allow_from=fd00::3", "run_dir=run"]
    plan = mishap("wait", step=1, once=tmp_path / "reached")
    with running([*first.prefix, *GACLI, "train", *tiny, *keys], cwd=tmp_path, MISHAP=plan) as run:
        wait_for_mishap(tmp_path / "reached", run)
        ports = listening_ports(run.pid)
        assert len(ports) == 2
        for port in ports:
            assert second.admitted(["10.0.0.2", "fd00::2", "fd00::3"], port) == ["fd00::3"]
        (tmp_path / "reached.go").touch()
        code, output = finish(run)
    assert code == 0, output
    assert drift(tmp_path / "run", reference) < 1e-4


def listening_ports(pid):
    """Every TCP port that listens in the namespace of that process."""
    tables = (Path(f"/proc/{pid}/net/{name}").read_text() for name in ("tcp", "tcp6"))
    rows = [line.split() for table in tables for line in table.splitlines()[1:]]
    return [int(row[1].rpartition(":")[2], 16) for row in rows if row[3] == "0A"]
