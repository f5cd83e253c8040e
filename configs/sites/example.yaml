# A site profile. Copy it, keep the lines that your cluster needs, and launch with cluster=<its path>,
# or with cluster=<name> once it is saved as configs/sites/<name>.yaml.
site:
  partition: gpu
  cpu_partition: cpu
  account: my-project
  qos: normal
  constraint: h100
  modules: [cuda/12.8]
  gpu_request: gpus-per-node
  request_memory: false
  max_minutes: 1440
ranks_per_node: 4
