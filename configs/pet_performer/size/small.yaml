# Trains within an hour on two cores that have bf16: 8,400 tokens a scan.
field_of_view:
  shape: [80, 56, 120]
lpips:
  network: vgg
  slice_share: 0.03
pet_vqgan: &vqgan
  network:
    widths: [32, 64]
    residual_blocks: 2
    codebook: {codes: 256, dimension: 32}
  discriminator: {width: 16, layers: 2}
  discriminator_rate_ratio: 0.5
  loss: {lpips: 0.0002, adversarial: 0.0002}
  crop: [32, 32, 32]
  training: &training
    steps: 3000
    batch_size: 4
    learning_rate: 1.5e-3
    schedule: cosine
    warmup_steps: 50
    betas: [0.9, 0.99]
ct_vqgan:
  <<: *vqgan
  training:
    <<: *training
    steps: 1200
performer:
  network: {layers: 3, heads: 4, width: 128, head_size: 32, features: 32, feed_forward_ratio: 2, redraw_every_steps: null}
  training:
    steps: 4000
    learning_rate: 3e-3
    schedule: cosine
    betas: [0.9, 0.99]
unet:
  network: {widths: [24, 48, 64]}
  crop: [40, 40, 48]
  training: {steps: 10000, batch_size: 2, learning_rate: 4e-3}
resources:
  all: {cpus_per_rank: 2, memory_gb_per_rank: 4, minutes: 120}
