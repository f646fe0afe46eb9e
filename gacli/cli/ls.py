"""`gacli ls`."""

from pathlib import Path

from gacli.cli.arguments import parser
from gacli.config.compose import add_folder_arguments
from gacli.config.hydra.loader import Loader
from gacli.config.hydra.sources import BUILT_IN, GROUPS, read_mapping
from gacli.config.yaml_file import read_text
from gacli.errors import UserError
from gacli.messages import did_you_mean
from gacli.safe_text import shown


def run(arguments: list[str]) -> int:
    options = parser("ls")
    options.add_argument("group", nargs="?", metavar="GROUP", help="only this group")
    add_folder_arguments(options)
    given = options.parse_args(arguments)
    loader = Loader(given.config_dir, given.config_name)
    if given.group and not loader.get_group_options(given.group):
        hint = did_you_mean(given.group, GROUPS) or f" The groups are {', '.join(GROUPS)}."
        raise UserError(f"There is no group '{given.group}'.{hint}")
    listings = (_listing(loader, group) for group in ([given.group] if given.group else GROUPS))
    print(shown("\n\n".join(listings)))
    return 0


def _listing(loader: Loader, group: str) -> str:
    entries = read_mapping(BUILT_IN / "config.yaml")["defaults"]
    default = next(
        (each[group] for each in entries if isinstance(each, dict) and group in each), ""
    )
    options = sorted(loader.get_group_options(group), key=lambda option: option != default)
    labels = {option: option + " (default)" * (option == default) for option in options}
    width = max(map(len, labels.values()), default=0)
    lines = (
        f"  {label:<{width}}  {_summary(loader.repository.files(f'{group}/{option}'))}".rstrip()
        for option, label in labels.items()
    )
    return "\n".join([group, *lines])


def _summary(files: list[Path]) -> str:
    """An option's first comment."""
    if len(files) > 1:
        return f"{files[1]} clashes with the built-in option. Rename it."
    lines = read_text(files[0]).splitlines() if files else []
    comments = (line.lstrip("# ") for line in lines if line.startswith("#"))
    return next((text for text in comments if text and not text.startswith("@")), "")
