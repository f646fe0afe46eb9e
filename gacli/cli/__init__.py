"""The command line: one small module per subcommand."""

import importlib
import io
import signal
import sys
from contextlib import AbstractContextManager, nullcontext

from gacli import __version__
from gacli.cli.arguments import COMMANDS
from gacli.errors import GacliError, UserError
from gacli.launch.streams import reopen, reserve_standard_descriptors
from gacli.messages import did_you_mean

HELP = """\
gacli trains Keras models. The recipe decides the weights; the layout, only speed and memory.

usage: gacli COMMAND [ARGUMENTS]

{commands}

Start with:      gacli train strategy=mirrored accum_steps=8
More help:       gacli COMMAND --help, gacli --version
Tab completion:  eval "$(gacli -sc install=bash)"    (or zsh, or fish)"""

WITH_TENSORFLOW = ("train", "resume", "evaluate", "predict", "preview", "export", "verify")
PRINTING_FLAGS = ("-h", "--help", "-c", "--cfg", "--dry-run", "-sc", "--shell-completion")


def main(argv: list[str] | None = None) -> int:
    _prepare_streams()
    try:
        try:
            if argv is not None:
                return _dispatch(argv)
            with _head_start(sys.argv[1:]):
                return _dispatch(sys.argv[1:])
        finally:
            sys.stdout.flush()  # At exit, a failure could no longer be explained.
    except GacliError as error:
        print(f"error: {error}", file=sys.stderr)
        return error.exit_code
    except SystemExit as stop:  # argparse ends `--help` this way
        if not isinstance(stop.code, int):
            raise
        return stop.code
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:  # as in `gacli ls | head`
        return 128 + signal.SIGPIPE


def _head_start(arguments: list[str]) -> AbstractContextManager[None]:
    """Import TensorFlow on another core while the config is composed, if the command needs it."""
    only_prints = any(word.partition("=")[0] in PRINTING_FLAGS for word in arguments)
    if not arguments[1:] or arguments[0] not in WITH_TENSORFLOW or only_prints:
        return nullcontext()
    from gacli.launch.process.server import started_early

    return started_early()


def _prepare_streams() -> None:
    reserve_standard_descriptors()
    # A caller in this process may have put streams of its own in their place.
    if sys.stdout is sys.__stdout__:
        sys.stdout = reopen(1, sys.stdout, required=True)
    if sys.stderr is sys.__stderr__:
        sys.stderr = reopen(2, sys.stderr, required=False)
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.encoding.lower() != "utf-8":
        sys.stdout.reconfigure(errors="backslashreplace")  # A locale may lack a path's letters.


def _dispatch(arguments: list[str]) -> int:
    command, *rest = arguments or ["--help"]
    if command in ("-m", "--multirun") and rest[:1] == ["train"]:
        command, rest = "train", [command, *rest[1:]]
    if command in COMMANDS and rest[:1] in (["-sc"], ["--shell-completion"]):
        command, *rest = rest
    if command in COMMANDS:
        return importlib.import_module(f"gacli.cli.{command}").run(rest)
    if command in ("-sc", "--shell-completion"):
        return importlib.import_module("gacli.cli.completion").run(rest)
    if command in ("-h", "--help", "help"):
        print(HELP.format(commands="\n".join(f"  {c:<10}{text}" for c, text in COMMANDS.items())))
    elif command in ("-V", "--version"):
        print(f"gacli {__version__}")
    elif "=" in command:
        raise UserError(f"A command must come first, as in `gacli train {command}`.")
    else:
        hint = did_you_mean(command, [*COMMANDS, "--help", "--version"])
        raise UserError(f"Unknown command '{command}'.{hint} See `gacli --help`.")
    return 0
