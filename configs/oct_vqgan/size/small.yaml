# Trains in about ten minutes on two cores.
lpips:
  window: 32
vqgan:
  side: 128
  network: {widths: [16, 32, 64, 64], residual_blocks: 1, norm_groups: 1, dimension: 16}
  discriminator: {width: 16, layers: 2}
  codebook_rate_ratio: 10
  loss: {lpips: 0.02, vq: 0.1, triplet: 0.05, adversarial: 0.1}
  training:
    steps: 2000
    batch_size: 4
    learning_rate: 1e-3
    schedule: cosine
    warmup_steps: 30
    betas: [0.9, 0.99]
resources:
  all: {cpus_per_rank: 2, memory_gb_per_rank: 4, minutes: 120}
