"""Entry point of a worker that the chief starts through SSH."""

import json
import os
import sys
import threading
from contextlib import suppress
from typing import Any

from pydantic import TypeAdapter

from gacli import __version__
from gacli.cluster.members import Cluster
from gacli.cluster.worker_request import WorkerRequest
from gacli.errors import GacliError, UserError
from gacli.launch.display import describe
from gacli.launch.process.child import WorkerExit
from gacli.launch.process.server import warm_up
from gacli.launch.process.ssh import encode_exit
from gacli.launch.signals import Stop, stop_on_signals
from gacli.launch.supervisor import Supervisor
from gacli.runs.config_file import config_from_text
from gacli.runs.events import Event, Notice, Started


def main() -> None:
    warm_up()
    line = sys.stdin.buffer.readline()
    if not line:
        return
    with stop_on_signals() as stop:
        threading.Thread(target=_stop_when_stdin_closes, args=(stop,), daemon=True).start()
        try:
            request = _read_request(json.loads(line))
            ended = Supervisor(on_event=_show, stop=stop, log=sys.stderr.buffer).attempt(request)
        except GacliError as error:
            ended = WorkerExit(error=error)
    with suppress(OSError):
        print(encode_exit(ended), flush=True)


def _read_request(fields: dict[str, Any]) -> WorkerRequest:
    if fields["version"] != __version__:
        raise UserError(
            f"This host has gacli {__version__} and the chief has {fields['version']}. Install "
            "the same version on both."
        )
    with suppress(OSError):  # It need not exist here, unless the user's own modules are in it.
        os.chdir(fields["folder"])
    config = config_from_text(fields["config"])
    config.dataset.check_files()
    config.model.check_files()
    return WorkerRequest(
        config=config, cluster=TypeAdapter(Cluster).validate_python(fields["cluster"])
    )


def _stop_when_stdin_closes(stop: Stop) -> None:
    # Not through sys.stdin, whose lock this thread would hold as Python exits.
    while os.read(0, 1024):
        pass
    stop.at_once = True


def _show(event: Event) -> None:
    with suppress(OSError):
        if isinstance(event, Started):
            print(f"Training from step {event.step:,}.", flush=True)
        elif isinstance(event, Notice):
            print(describe(event), flush=True)


if __name__ == "__main__":
    main()
