# Runs in under a minute on two cores.
field_of_view:
  shape: [40, 28, 80]
unet:
  network: {widths: [16, 32], residual_blocks: 1}
  crop: [24, 24, 32]
  training: {steps: 400, batch_size: 2, learning_rate: 6e-3, warmup_steps: 20}
logging:
  validations: 4
resources:
  all: {cpus_per_rank: 1, memory_gb_per_rank: 2, minutes: 30}
