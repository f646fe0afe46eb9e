"""Decides how a recipe runs on the devices at hand: its speed and memory, never its weights."""
