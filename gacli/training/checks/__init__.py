"""The parts of `verify`, `doctor` and a sweep's own checks that need TensorFlow."""
