# Runs in about a minute on two cores. It downloads the backbone, 45 MB.
outline:
  training: {steps: 400, batch_size: 8}
memory: {scans: 100, patches: 1024}
logging:
  validations: 4
resources:
  all: {cpus_per_rank: 1, memory_gb_per_rank: 2, minutes: 30}
