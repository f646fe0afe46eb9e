"""From the `strategy` keys to a team."""

import tensorflow as tf

from gacli.config.schema import Config
from gacli.strategies.devices import set_up_devices
from gacli.strategies.team import Team

_team: Team | None = None


def connect(config: Config) -> Team:
    """Return this process's team. TensorFlow allows one, so only the first call decides it."""
    global _team
    if _team is None:
        _team = _connect(config)
    return _team


def _connect(config: Config) -> Team:
    devices = set_up_devices(config.strategy, config.memory_limit)
    if len(devices.names) > 1 or config.strategy.name == "mirrored":
        strategy = tf.distribute.MirroredStrategy(list(devices.names))
    else:
        strategy = tf.distribute.OneDeviceStrategy(devices.names[0])
    return Team(
        strategy=strategy,
        accelerator=devices.accelerator,
        devices=devices.labels,
        notices=devices.notices,
    )
