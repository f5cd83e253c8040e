# Trains in about half an hour on one core.
field_of_view:
  shape: [80, 56, 120]
unet:
  network: {widths: [24, 48, 64]}
  crop: [40, 40, 48]
  training: {steps: 10000, batch_size: 2, learning_rate: 4e-3}
resources:
  all: {cpus_per_rank: 2, memory_gb_per_rank: 4, minutes: 60}
