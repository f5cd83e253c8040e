# Runs in about a minute on two cores.
field_of_view:
  shape: [40, 28, 80]
baseline:
  network: {widths: [8, 16, 32], bottleneck_width: 2, latent_size: 32}
  training: {steps: 300, learning_rate: 2e-3, warmup_steps: 20}
logging:
  validations: 4
resources:
  all: {cpus_per_rank: 1, memory_gb_per_rank: 2, minutes: 30}
