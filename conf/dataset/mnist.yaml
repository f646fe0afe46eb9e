# MNIST's handwritten digits, through tfds.
_target_: gacli.data.tfds_set.open_tfds
name: mnist
