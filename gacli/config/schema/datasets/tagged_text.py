"""The keys of `dataset=tagged_text`."""

from typing import Annotated, Literal

from pydantic import Field

from gacli.config.schema.datasets.base import Cache, Name, Names
from gacli.config.schema.datasets.records import RecordFileConfig
from gacli.config.schema.tags import Layout, Recipe


class TaggedTextConfig(RecordFileConfig):
    input: Recipe[Name | None] = None
    """The column of words or texts. CoNLL's columns are numbered from 0."""
    label: Recipe[Name | None] = None
    """The column of tags or spans."""
    tags: Recipe[Names] = ()
    """The names of numbered tags, from 0; or tags that the training file lacks."""
    scheme: Recipe[Literal["iob2", "as_written"]] = "iob2"
    """Rewrite tags that mark entities as `iob2`, or train on them `as_written`."""
    overlaps: Recipe[Literal["refuse", "longest"]] = "refuse"
    """Where spans overlap, `refuse` the file or keep the `longest`."""
    cut_words: Recipe[Literal["refuse", "widen"]] = "refuse"
    """Where a span begins or ends inside a word, `refuse` the file or `widen` the span."""
    subwords: Recipe[bool] = False
    """Tag each token of a raw text, for spans that are parts of words."""
    sequence_length: Recipe[Annotated[int, Field(ge=3, le=2**24)] | None] = None
    """Tokens per window of a text. By default a pretrained encoder's limit, else 128."""
    cache: Layout[Cache] = "auto"
    """Hold the examples in memory, or make them per batch. `auto` holds up to 160 MB."""
