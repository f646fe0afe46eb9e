# All 70,000 images of Fashion-MNIST, through tfds.
_target_: gacli.data.tfds_set.open_tfds
name: fashion_mnist
