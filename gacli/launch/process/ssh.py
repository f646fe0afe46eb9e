"""The chief's side of a worker on another host, started through the system's OpenSSH client.

The config and the SSH group's variables travel on the client's stdin, so no shell expands them and
no list of processes shows them. The worker ends when that stream closes, however the chief ends.
"""

import json
import os
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from pydantic import TypeAdapter

from gacli import __version__, errors
from gacli.cluster.members import Cluster, Member
from gacli.cluster.worker_request import WorkerRequest
from gacli.launch.process.child import Crashed, Killed, WorkerExit
from gacli.launch.process.parent import Inbox
from gacli.launch.process.pipes import LogCopier, Piped
from gacli.runs.config_file import config_to_text
from gacli.safe_text import redact

EXIT_MARK = "\x1egacli-ended "
"""Starts the worker's last line, among whatever the host and the user's code print."""
SSH_FAILED = 255
NO_GACLI = 127
# Reads the setup command and then each NAME=value from stdin, where a NUL ends each of them.
SET_UP = (
    'IFS= read -rd "" gacli_line && eval "$gacli_line" </dev/null && '
    'while IFS= read -rd "" gacli_line && [ "$gacli_line" ]; do export "$gacli_line"; done && '
    'exec "$@"'
)
FIND_PYTHON = (
    'for python; do "$python" -P -c "import gacli" 2>/dev/null && '
    'exec "$python" -P -m gacli.launch.remote; done; '
    f'echo "gacli is not installed for any of: $*" >&2; exit {NO_GACLI}'
)


def ssh_command(member: Member) -> list[str]:
    login = member.login
    assert login
    pythons = ["python3", sys.executable] if login.setup else [sys.executable, "python3"]
    remote = ["bash", "-c", SET_UP, "gacli"]
    remote += ["/bin/sh", "-c", FIND_PYTHON, "gacli", *pythons]
    # A prompt could not be answered, so an unknown host key or a password is an error.
    command = ["ssh", "-T", "-o", "BatchMode=yes", "-o", "ServerAliveInterval=15"]
    for flag, value in (("-l", login.username), ("-p", login.port), ("-i", login.key_file)):
        command += [flag, str(value)] if value else []
    return [*command, "--", member.host, shlex.join(remote)]


class Remote:
    """Like `Child`, but its messages are the lines that it prints, and then `WorkerExit`."""

    def __init__(self, request: WorkerRequest, *, inbox: Inbox, log: IO[bytes]) -> None:
        cluster = request.cluster
        assert cluster and cluster.rank
        member = cluster.members[cluster.rank]
        assert member.login
        self._inbox, self._variables = inbox, member.login.environment
        fields = {
            "version": __version__,
            "config": config_to_text(request.config),
            "cluster": TypeAdapter(Cluster).dump_python(
                cluster, mode="json", exclude={"members": {"__all__": {"login"}}}
            ),
            "folder": str(Path.cwd()),
        }
        variables = [f"{name}={value}" for name, value in self._variables.items()]
        parts = [member.login.setup or "true", *variables, "", f"{json.dumps(fields)}\n"]
        self._request = "\0".join(parts)
        label = f"[{cluster.name(cluster.rank)}] "
        try:
            copier = LogCopier(log, {**os.environ, **self._variables}, label)
            self._ssh = Piped(ssh_command(member), copier)
        except FileNotFoundError as error:
            raise errors.UserError(
                "A resource spec with several nodes needs `ssh`. Install the OpenSSH client."
            ) from error
        self._ssh.listen(self._relay)

    def close(self) -> None:
        self._ssh.close(wait_seconds=2)

    def _relay(self, lines: Iterator[str]) -> None:
        self._ssh.send(self._request)
        for line in lines:
            printed, _, encoded_exit = line.partition(EXIT_MARK)
            if printed.strip():
                self._inbox.put((self, redact(printed.rstrip(), self._variables)))
            if encoded_exit:
                self._ssh.errors.drain()
                self._inbox.put((self, _decode_exit(json.loads(encoded_exit))))
                return
        self._inbox.put((self, WorkerExit(error=self._explain(self._ssh.exit_code()))))

    def _explain(self, code: int) -> errors.GacliError:
        stderr = "".join(f"\n  {line}" for line in self._ssh.errors.last_lines)
        if code == NO_GACLI:
            return errors.UserError(
                f"Cannot start gacli:{stderr}\nInstall it there, or give the node's SSH group a "
                "python_venv command that activates its environment."
            )
        if code == SSH_FAILED:
            return Crashed(
                f"SSH failed:{stderr}\nCheck that `ssh` logs in to that host without a prompt."
            )
        return Crashed(f"The worker's command ended with exit code {code}.{stderr}")


def encode_exit(ended: WorkerExit) -> str:
    error = ended.error
    fields = {
        "value": ended.value,
        "kind": error and type(error).__name__,
        "message": str(error),
        "next_plan": getattr(error, "next_plan", None),
    }
    return EXIT_MARK + json.dumps(fields)


def _decode_exit(fields: dict[str, Any]) -> WorkerExit:
    if fields["kind"] is None:
        return WorkerExit(value=fields["value"])
    if fields["kind"] == "OutOfMemory":
        return WorkerExit(error=errors.OutOfMemory(fields["message"], fields["next_plan"]))
    kinds = {kind.__name__: kind for kind in (Crashed, Killed, errors.UserError, errors.WorkerLost)}
    return WorkerExit(error=kinds.get(fields["kind"], errors.GacliError)(fields["message"]))
