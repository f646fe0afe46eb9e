"""This module has moved to `gacli.runs.config_file`."""

from gacli.runs.config_file import (  # noqa: F401
    PYTHON_INPUTS,
    config_from_text,
    config_to_text,
    read_config,
    with_inputs_in,
    write_config,
)
