"""Devices and workers."""

from gacli.strategies.connecting import connect
from gacli.strategies.team import Team

__all__ = ["Team", "connect"]
