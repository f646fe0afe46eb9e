"""The recipe decides the weights; the layout decides only speed and memory."""

__version__ = "0.1.0"
