# Several processes or hosts, from TF_CONFIG, Slurm, a resource spec or strategy.workers.
name: multi_worker
