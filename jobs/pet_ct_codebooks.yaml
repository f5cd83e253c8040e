# Four CT codebooks, from few wide codes to many narrow ones, as in the PET paper. They share one PET VQ-GAN.
job: pet_performer
size: paper
run_dir: runs/pet_ct_codebooks
data:
  source: data/pet
method: paper
sampling: {sequences: 1, decodes: 1}
score.kind: residual
growing.basis: none
variants:
  - {name: 64x256, ct_vqgan.network.codebook: {codes: 64, dimension: 256}}
  - {name: 256x128, ct_vqgan.network.codebook: {codes: 256, dimension: 128}}
  - {name: 1024x64, ct_vqgan.network.codebook: {codes: 1024, dimension: 64}}
  - {name: 2048x32, ct_vqgan.network.codebook: {codes: 2048, dimension: 32}}
