# Every part of the OCT paper's job, at a size that takes seconds.
job: oct_vqgan
size: demo
cluster: local
run_dir: runs/tiny-oct
data:
  source: phantoms
  phantoms: {train: 7, val: 6, test: 20}
runtime: {device: cpu, precision: fp32}
vqgan:
  side: 32
  network: {widths: [4, 4, 8], codes: 16, dimension: 4}
  discriminator: {width: 4, layers: 1}
  codebook_rate_ratio: 2
  gan_warmup_share: 0.3
  training: {steps: 5, batch_size: 4, warmup_steps: 0, learning_rate: 1.0e-3}
logging: {every_steps: 1, validations: 1}
