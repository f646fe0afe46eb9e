# A constant learning rate, after any warm-up.
name: constant
