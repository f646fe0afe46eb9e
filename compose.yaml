# Two workers that train one run, and TensorBoard on http://localhost:6006.
#
#   docker compose up --build                                        on CPUs
#   docker compose -f compose.yaml -f compose.gpu.yaml up --build    with a GPU for each worker
#
# `docker compose stop` checkpoints, and the next `up` continues.

x-image: &image
  build: {context: ., args: {GPU: "0"}}
  # Whoever owns ./outputs.
  user: ${GACLI_USER:-1000:1000}

x-worker: &worker
  <<: *image
  command: [train, strategy=multi_worker, accum_steps=8, run_dir=/outputs/compose, resume=auto]
  stop_grace_period: 2m

# The workers' port has no authentication, so it is not published.
services:
  chief:
    <<: *worker
    environment:
      TF_CONFIG: >-
        {"cluster": {"chief": ["chief:15000"], "worker": ["worker:15000"]},
        "task": {"type": "chief", "index": 0}}
    volumes: ["./outputs:/outputs"]

  worker:
    <<: *worker
    environment:
      TF_CONFIG: >-
        {"cluster": {"chief": ["chief:15000"], "worker": ["worker:15000"]},
        "task": {"type": "worker", "index": 0}}

  tensorboard:
    <<: *image
    entrypoint: [tensorboard, --logdir, /outputs, --bind_all]
    command: []
    ports: ["127.0.0.1:6006:6006"]
    volumes: ["./outputs:/outputs:ro"]
