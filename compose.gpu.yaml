# Gives each worker of compose.yaml the GPU image and a GPU of its own.

x-gpu: &gpu
  build: {args: {GPU: "1"}}
  # NCCL passes data through /dev/shm, and Docker's default of 64 MB is too small for it.
  shm_size: 1gb
  ulimits: {memlock: -1}

services:
  chief:
    <<: *gpu
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, device_ids: ["0"], capabilities: [gpu]}]

  worker:
    <<: *gpu
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, device_ids: ["1"], capabilities: [gpu]}]
