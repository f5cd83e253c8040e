# Unlabelled lesions in none, half and all of the training scans, without and with suspect tokens left out.
job: pet_performer
size: paper
run_dir: runs/pet_affected
method: generative
sweep:
  data.source: [data/pet-none, data/pet-half, data/pet-all]
  suspects.enabled: [false, true]
