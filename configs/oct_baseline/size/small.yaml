# Trains within ten minutes on two cores.
side: 128
baseline:
  network: {widths: [16, 32, 64, 64], bottleneck_width: 8, latent_size: 128, vit: vit_tiny_patch16_224, convnext: convnext_atto}
  training: {steps: 4000, batch_size: 8, learning_rate: 5e-4}
resources:
  all: {cpus_per_rank: 2, memory_gb_per_rank: 4, minutes: 60}
