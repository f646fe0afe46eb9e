"""Moved to `gacli.data.targets`."""

from gacli.data.targets import Identities

__all__ = ["Identities"]
