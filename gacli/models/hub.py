"""`model=hub`: a keras-hub preset or a Hugging Face model, with its own preprocessing."""

from typing import Any

import keras

from gacli.config.schema.models import HubConfig
from gacli.models.causal.settings import DEFAULTS, Settings, read_settings
from gacli.models.pretrained import open_family
from gacli.models.published import read_json
from gacli.models.sentence.preset import open_preset as encoder_preset  # noqa: F401
from gacli.models.spec import Problem


def build(config: HubConfig, problem: Problem) -> keras.Model:
    family = open_family(config)
    assert family
    return family.build(config, problem)


def published_config(preset: str) -> dict[str, Any]:
    return dict(read_json(preset, "config.json"))


def causal_settings(config: HubConfig, problem: Problem) -> Settings | None:
    if config.converter != "auto" or not problem.causal:
        return None
    published = published_config(config.preset)
    if published.get("model_type") not in DEFAULTS:
        return None
    return read_settings(config.preset, published)
