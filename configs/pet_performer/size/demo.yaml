# Runs in minutes on two cores, with no download: LPIPS, which needs pretrained weights, is off.
field_of_view:
  shape: [40, 28, 80]
pet_vqgan: &vqgan
  network:
    widths: [16, 32]
    residual_blocks: 1
    codebook: {codes: 128, dimension: 16}
  discriminator: {width: 8, layers: 2}
  discriminator_rate_ratio: 0.5
  loss: {lpips: 0, adversarial: 0.0002}
  crop: [24, 24, 24]
  training: &training
    steps: 700
    batch_size: 4
    learning_rate: 3e-3
    schedule: cosine
    warmup_steps: 20
    betas: [0.9, 0.99]
ct_vqgan:
  <<: *vqgan
  training:
    <<: *training
    steps: 250
performer:
  network: {layers: 2, heads: 2, width: 64, head_size: 32, features: 32, feed_forward_ratio: 2, redraw_every_steps: null}
  augmentations: 2
  training:
    steps: 700
    learning_rate: 5e-3
    schedule: cosine
    warmup_steps: 30
    betas: [0.9, 0.99]
unet:
  network: {widths: [16, 32], residual_blocks: 1}
  crop: [24, 24, 32]
  training: {steps: 400, batch_size: 2, learning_rate: 6e-3, warmup_steps: 20}
logging:
  validations: 4
resources:
  all: {cpus_per_rank: 1, memory_gb_per_rank: 2, minutes: 30}
