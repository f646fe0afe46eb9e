"""Models that a config can name."""
