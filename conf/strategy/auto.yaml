# A cluster or TPU that the environment names; else several GPUs, one GPU or the CPU.
name: auto
