"""The input pipeline: the order of the examples, their fetching and their augmentation."""
