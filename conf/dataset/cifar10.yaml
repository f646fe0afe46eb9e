# CIFAR-10's colour photographs, through tfds.
_target_: gacli.data.tfds_set.open_tfds
name: cifar10
