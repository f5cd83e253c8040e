# The PET paper's sweep of the PET codebook: 24 PET-only models, scored by one healed reconstruction.
job: pet_performer
size: paper
run_dir: runs/pet_codebooks
data:
  source: data/pet
method: paper
performer.network.use_ct: false
sampling: {sequences: 1, decodes: 1}
score.kind: residual
growing.basis: none
sweep:
  pet_vqgan.network.codebook.codes: [64, 128, 256, 512, 1024, 2048]
  pet_vqgan.network.codebook.dimension: [32, 64, 128, 256]
