# Two hosts with two GPUs each. On the chief, run:
#
#     gacli train strategy.resource_spec=examples/resource_spec.yml
nodes:
  - address: 10.0.0.1
    gpus: [0, 1]
    chief: true
  - address: 10.0.0.2
    gpus: [0, 1]
    ssh_config: lab

ssh:
  lab:
    username: trainer
    port: 22
    key_file: ~/.ssh/id_ed25519
    python_venv: source ~/gacli/.venv/bin/activate
    shared_envs:
      NCCL_SOCKET_IFNAME: eth0
