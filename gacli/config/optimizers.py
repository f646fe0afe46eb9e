"""The `optimizer` group."""

from gacli.config.section import Target


class OptimizerConfig(Target):
    """A Keras optimizer: `locate()(**arguments)` builds it."""
