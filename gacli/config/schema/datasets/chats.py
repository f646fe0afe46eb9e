"""Datasets of chats and of preferences between replies."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from gacli.config.schema.datasets.base import Cache, Location, Names, require_path
from gacli.config.schema.datasets.records import RecordFileConfig
from gacli.config.schema.tags import Layout, Recipe
from gacli.errors import UserError

# Without dataset.sequence_length, examples are padded to the longest, within these bounds.
SHORTEST_UNASKED, LONGEST_UNASKED = 512, 4096


class ChatConfig(RecordFileConfig):
    template: Recipe[Literal["chatml", "alpaca", "plain"] | Location | None] = None
    """The chat template: `chatml`, `alpaca`, `plain` or a Jinja file. By default the model's."""
    sequence_length: Recipe[Annotated[int, Field(ge=2, le=2**24)] | None] = None
    """Cut examples to this many tokens."""
    omit: Recipe[Names] = ()
    """What to leave out of each record: `reasoning`, `text_beside_calls`, `system` or a field."""
    cache: Layout[Cache] = "auto"
    """Hold the examples in memory, or make them per batch. `auto` holds up to 160 MB."""

    def check_files(self) -> None:
        super().check_files()
        if isinstance(self.template, Path):
            try:
                require_path("template", self.template, "file")
            except UserError as error:
                raise UserError(f"{error} Built in are chatml, alpaca and plain.") from error
