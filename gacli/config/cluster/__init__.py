"""The workers of a run, and the ways in which they are described."""
