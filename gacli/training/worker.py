"""What a training process does with its order."""

from typing import Literal

from gacli.config.order import Order
from gacli.runs.events import Link
from gacli.runs.folder import RunFolder
from gacli.strategies import connect
from gacli.training.train import train


def work(link: Link, order: Order) -> Literal["finished", "interrupted"]:
    team = connect(order.config)
    accum_steps = order.accum_steps
    if order.fitted_on not in (None, (team.replicas, list(team.devices))):
        accum_steps = None
    return train(order.config, RunFolder(order.folder), link, accum_steps=accum_steps)
