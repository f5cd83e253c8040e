# Trains in about ten minutes on one core.
field_of_view:
  shape: [80, 56, 120]
baseline:
  network: {widths: [16, 32, 64, 64], bottleneck_width: 8, latent_size: 128}
  training: {steps: 3000, batch_size: 2, learning_rate: 1e-3}
resources:
  all: {cpus_per_rank: 2, memory_gb_per_rank: 4, minutes: 60}
