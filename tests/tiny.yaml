# Every part of the PET job, at a size that takes seconds. method=default adds the U-Net, whose untrained maps are flat.
job: pet_performer
size: demo
method: generative
cluster: local
run_dir: runs/tiny
data:
  source: phantoms
  phantoms: {train: 5, val: 2, test: 3, spacing_mm: 25}
field_of_view: {shape: [16, 12, 32], spacing_mm: [25, 25, 25]}
runtime: {device: cpu, precision: fp32}
pet_vqgan: &vqgan
  network: {widths: [4, 8], residual_blocks: 1, codebook: {codes: 16, dimension: 4}}
  discriminator: {width: 4, layers: 1}
  loss: {adversarial: 0.05}
  crop: [12, 12, 12]
  training: {steps: 5, batch_size: 4, warmup_steps: 0, learning_rate: 1.0e-3}
ct_vqgan: *vqgan
performer:
  network: {layers: 2, heads: 2, width: 16, head_size: 8, features: 8, redraw_every_steps: 2}
  augmentations: 1
  training: {steps: 5, batch_size: 4, warmup_steps: 0, learning_rate: 1.0e-3}
unet:
  network: {widths: [4, 8], residual_blocks: 1}
  crop: [12, 12, 12]
  training: {steps: 5, batch_size: 4, warmup_steps: 0, learning_rate: 1.0e-3}
sampling: {sequences: 6, decodes: 2, mark_below: 0.05}
logging: {every_steps: 1, validations: 1}
