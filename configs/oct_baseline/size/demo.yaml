# Runs in about a minute on two cores.
side: 96
baseline:
  network: {widths: [8, 16, 32], bottleneck_width: 4, latent_size: 32, vit: vit_tiny_patch16_224, convnext: convnext_atto}
  training: {steps: 200, batch_size: 4, learning_rate: 1e-3, warmup_steps: 20}
logging:
  validations: 4
resources:
  all: {cpus_per_rank: 1, memory_gb_per_rank: 2, minutes: 30}
