# The cores of the TPU that strategy.tpu or TPU_NAME names.
name: tpu
