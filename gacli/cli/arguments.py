"""The commands, and the parser that each of them starts from."""

import argparse
from typing import NoReturn

from gacli.errors import UserError
from gacli.messages import misspelt, offer

COMMANDS = {
    "train": "Train a model; with -m, one job per combination of values.",
    "preview": "Show the first examples as the model gets them.",
    "resume": "Continue a run, a sweep or a search.",
    "verify": "Check that your recipe gives the same weights on another layout.",
    "search": "Search for hyperparameters, and stop poor trials early.",
    "evaluate": "Score a run's model.",
    "predict": "Apply a run's model to new inputs.",
    "export": "Write a run's model for TensorFlow Serving, Hugging Face, ONNX or LiteRT.",
    "report": "Compare runs in one HTML page.",
    "ls": "List the options of each config group.",
    "doctor": "Check the versions, devices and drivers.",
}


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        hint = ""
        if message.startswith("unrecognized arguments: "):
            typed = message.split()[2].partition("=")[0]
            hint = self._hint(typed)
        raise UserError(f"{message[0].upper()}{message[1:]}.{hint} See `{self.prog} --help`.")

    def _hint(self, flag: str) -> str:
        flags, key = self._option_string_actions, flag.lstrip("-").replace("-", "_")
        if flag in ("--config-path", "-cp") and "--config-dir" in flags:
            return " Use --config-dir."
        if hint := offer(misspelt(flag, flags)):
            return hint
        from gacli.config.hydra.sources import GROUPS
        from gacli.config.keys import known_keys
        from gacli.config.suggestions import suggest_key

        if flag.startswith("--") and (meant := suggest_key(key, [*known_keys(), *GROUPS])):
            return f" Config keys are set without dashes, as in {meant}=..."
        return ""


def add_trust_flag(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--trust",
        action="store_true",
        help="run the code that someone else's folder names, and remember that you trust it",
    )


def parser(command: str, add_help: bool = True) -> Parser:
    return Parser(
        prog=f"gacli {command}",
        description=COMMANDS[command],
        formatter_class=argparse.RawDescriptionHelpFormatter,
        add_help=add_help,
        allow_abbrev=False,
    )
