# No wrapper and no micro-batches.
name: none
