"""Health checks: waiting for the other workers to start, and detecting one that is lost."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import tensorflow as tf

from gacli.cluster.firewall import unlisted_source
from gacli.cluster.members import Cluster
from gacli.compat.collectives import check_peer
from gacli.errors import WorkerLost

SECONDS_BETWEEN_CHECKS = 1
# A worker that has failed still answers while it shuts down.
SECONDS_TO_EXIT = 4


class HealthCheck:
    def __init__(self, cluster: Cluster, timeout_seconds: float) -> None:
        self._cluster = cluster
        self._others = [n for n in range(len(cluster.members)) if n != cluster.rank]
        self._timeout_seconds = timeout_seconds
        self._stopped = threading.Event()
        # In parallel, so that a dozen unreachable hosts take no longer than one.
        self._pool = ThreadPoolExecutor(min(len(self._others), 64))

    def _check(self, workers: list[int]) -> dict[int, tf.errors.OpError]:
        """The workers that did not answer, each with its error."""
        seconds = min(5, self._timeout_seconds / 2)
        answers = {n: self._pool.submit(check_peer, n, seconds) for n in workers}
        return {n: error for n, answer in answers.items() if (error := answer.exception())}

    def _names(self, workers: list[int]) -> str:
        names = ", ".join(map(self._cluster.name, workers))
        return names[0].upper() + names[1:]

    def wait_for_all(self, timeout_seconds: float, on_delay: Callable[[str], None]) -> None:
        start, missing, reported = time.monotonic(), self._others, False
        while missing := list(self._check(missing)):
            waited = time.monotonic() - start
            if waited > timeout_seconds:
                raise WorkerLost(
                    f"{self._names(missing)} did not arrive within {timeout_seconds:g} s. Check "
                    "that it started and that this host can reach its port, or raise "
                    f"strategy.join_timeout_seconds.{self._address_hint(missing[0])}"
                )
            if waited > 15 and not reported:
                reported = True
                names = ", ".join(map(self._cluster.name, missing))
                on_delay(f"Waiting for {names}.{self._address_hint(missing[0])}")
            time.sleep(0.1)

    def _address_hint(self, worker: int) -> str:
        """A sentence of advice, if this host connects from an address that is not listed."""
        hosts = [member.host for member in self._cluster.members]
        source = unlisted_source(hosts[worker], hosts)
        if source is None:
            return ""
        return (
            f" This host connects from {source}, which is no worker's address, so "
            "strategy.allow_from must include it on every worker."
        )

    def watch(self, on_lost: Callable[[WorkerLost], None]) -> None:
        """Check the peers from a thread, since a collective whose peer is cut off never ends."""
        threading.Thread(target=self._watch, args=(on_lost,), daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()

    def _watch(self, on_lost: Callable[[WorkerLost], None]) -> None:
        last_seen = dict.fromkeys(self._others, time.monotonic())
        while not self._stopped.wait(SECONDS_BETWEEN_CHECKS):
            errors, now = self._check(self._others), time.monotonic()
            last_seen |= {n: now for n in self._others if n not in errors}
            ended = [n for n, error in errors.items() if _has_ended(error)]
            silent = [n for n in errors if now - last_seen[n] > self._timeout_seconds]
            # A peer that ends with the run may do so a moment before this worker does.
            if ended and not self._stopped.wait(SECONDS_BETWEEN_CHECKS):
                on_lost(self._ended(ended))
            # Check once more: this process itself may have been suspended, as by Ctrl-Z.
            elif (silent := list(self._check(silent))) and not self._stopped.is_set():
                on_lost(self._silent(silent))

    def explain(self, error: tf.errors.OpError) -> WorkerLost | None:
        """The lost worker that caused an operation to fail, if one did."""
        kinds = tf.errors.UnavailableError | tf.errors.AbortedError | tf.errors.CancelledError
        # TensorFlow passes a peer's error on under that error's own type.
        if not isinstance(error, kinds) and "from remote target" not in error.message:
            return None
        deadline = time.monotonic() + SECONDS_TO_EXIT
        while time.monotonic() < deadline:
            if gone := list(self._check(self._others)):
                return self._ended(gone)
            time.sleep(0.1)
        text = "The connection to another worker broke. Its output may give the cause."
        return WorkerLost(text, ended=True)

    def _ended(self, workers: list[int]) -> WorkerLost:
        text = f"{self._names(workers)} died or left; its own output gives the cause."
        return WorkerLost(text, ended=True)

    def _silent(self, workers: list[int]) -> WorkerLost:
        return WorkerLost(
            f"{self._names(workers)} has not answered for {self._timeout_seconds:g} s: it is cut "
            "off or frozen."
        )


def _has_ended(error: tf.errors.OpError) -> bool:
    """Whether the error shows that nothing listens on the port, or that a new process does."""
    restarted = isinstance(error, tf.errors.FailedPreconditionError)
    return restarted or "Connection refused" in error.message
