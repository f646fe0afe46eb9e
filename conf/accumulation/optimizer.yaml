# The optimizer's wrapper accumulates.
name: optimizer
