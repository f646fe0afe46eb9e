# One GPU, or the CPU.
name: one_device
