"""What is checked before a single run starts, from the command or from Python."""

from collections.abc import Sequence

from gacli.cluster.capacity import check_capacity, check_layout
from gacli.cluster.nvidia import may_have_gpus
from gacli.config.hydra.overrides import key_of
from gacli.config.schema import Config
from gacli.errors import UserError
from gacli.runs.sweep_folder import SweepFolder


def check_single_run(config: Config, overrides: Sequence[str]) -> list[str]:
    """Refuse a run that cannot start, and return warnings about one that can."""
    for key in map(key_of, overrides):
        if key.startswith(("sweep.", "search.", "hydra/launcher", "hydra/sweeper")):
            raise UserError(f"{key} does nothing in a single run. Add -m, or use `gacli search`.")
    config.check_files()
    check_layout(config, None if may_have_gpus() else 0)
    if config.run_dir and SweepFolder(config.run_dir).exists():
        raise UserError(f"{config.run_dir} holds a sweep. Choose another run_dir.")
    return list(check_capacity(config, may_have_gpus()))
