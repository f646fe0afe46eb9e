"""What a run would report, found without training it."""

from gacli.config.schema import Config
from gacli.config.strategy import StrategyConfig
from gacli.strategies.devices import set_up_devices
from gacli.training.assembly import assemble


def reported(config: Config) -> tuple[list[str], bool]:
    """The names of the metrics beside the loss, and whether there is a validation split."""
    set_up_devices(StrategyConfig(name="one_device", accelerator="cpu"), None)
    parts = assemble(config)
    return [metric.name for metric in parts.metrics], parts.data.validation is not None
