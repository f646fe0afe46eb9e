"""The ways to get a replica's part of the step's gradient. Each is a `GradientMethod`."""
