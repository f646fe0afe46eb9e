# Adafactor: factored second moments, for little memory.
_target_: keras.optimizers.Adafactor
