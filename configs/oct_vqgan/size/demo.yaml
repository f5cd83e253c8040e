# Runs in about a minute on two cores, with no download: LPIPS, which needs pretrained weights, is off.
vqgan:
  side: 96
  network: {widths: [8, 16, 32, 32], residual_blocks: 1, norm_groups: 1, codes: 64, dimension: 8}
  discriminator: {width: 8, layers: 2}
  gan_warmup_share: 0.8
  codebook_rate_ratio: 10
  loss: {lpips: 0, vq: 0.1, triplet: 0.01, adversarial: 0.05}
  training:
    steps: 500
    batch_size: 2
    learning_rate: 3e-3
    schedule: cosine
    warmup_steps: 20
    betas: [0.9, 0.99]
logging:
  validations: 4
resources:
  all: {cpus_per_rank: 1, memory_gb_per_rank: 2, minutes: 30}
