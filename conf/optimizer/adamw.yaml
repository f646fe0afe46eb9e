# Adam with decoupled weight decay.
_target_: keras.optimizers.AdamW
