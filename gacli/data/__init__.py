"""Datasets, fetched by index."""

import logging
from collections.abc import Callable
from dataclasses import replace

import hydra.utils

from gacli.config.schema.datasets import SCHEMAS
from gacli.config.schema.datasets.base import DatasetConfig
from gacli.data.base import Data, DataInfo, Split, Tokenizer
from gacli.data.targets import Request, TargetCodec

__all__ = ["Data", "DataInfo", "Split", "Tokenizer", "load"]

_log = logging.getLogger(__name__)


def load(
    config: DatasetConfig,
    *,
    task: TargetCodec,
    seed: int,
    tokenizer: Tokenizer | None = None,
    saved: DataInfo | None = None,
    announce: Callable[[str], None] = _log.info,
) -> Data:
    """Open the dataset. The arguments are described in `Request`."""
    config.check_files()
    # Sources are imported on demand: tfds alone would add half a second to every start.
    opener = config.target if config.target in SCHEMAS else "gacli.data.custom.open_custom"
    warnings: list[str] = []
    request = Request(
        targets=task,
        seed=seed,
        tokenizer=tokenizer,
        saved=saved,
        announce=announce,
        warn=warnings.append,
        trusts_labels=config.legacy_reading,
    )
    data = task.complete(hydra.utils.get_object(opener)(config, request), request)
    if saved:
        data = data.with_pixel_range(saved.pixel_range)
    return replace(data, warnings=(*data.warnings, *warnings))
