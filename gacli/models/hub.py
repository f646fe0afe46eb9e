"""`model=hub`, under the name that runs store as their `_target_`. See `pretrained/`."""

import keras

from gacli.config.schema.models import HubConfig
from gacli.models.pretrained import open_family
from gacli.models.spec import Problem


def build(config: HubConfig, problem: Problem) -> keras.Model:
    family = open_family(config)
    assert family
    return family.build(config, problem)
