"""`gacli train`."""

from gacli.cli.arguments import parser
from gacli.config.compose import add_config_arguments, freeze
from gacli.config.loader import Loader
from gacli.config.overrides import from_shell


def run(arguments: list[str]) -> int:
    command = parser("train")
    add_config_arguments(command)
    given = command.parse_intermixed_args(arguments)
    loader = Loader(given.config_dir, given.config_name)
    config = freeze(loader.compose([from_shell(argument) for argument in given.overrides]))
    config.check_files()

    from gacli.launch.run import run_in_terminal

    return run_in_terminal(config)
