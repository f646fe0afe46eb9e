# Two CPU replicas on this host, so that experiment=fashion_resource_spec runs anywhere.
nodes:
  - address: localhost
    cpus: [0, 1]
