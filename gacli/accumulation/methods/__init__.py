"""The ways to get a replica's part of the step's gradient. Each is a `GradientMethod`."""

from gacli.accumulation.forward import Forward
from gacli.accumulation.methods.cached import cached
from gacli.accumulation.methods.single_pass import single_pass
from gacli.accumulation.step import GradientMethod


def method_for(forward: Forward) -> GradientMethod:
    """The cheapest method that gives the whole batch's gradient for this model and loss."""
    return cached if forward.losses.couples_examples else single_pass
