# The model's wrapper accumulates, in one compiled graph per step.
name: model
