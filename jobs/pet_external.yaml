# One model, tested on its own test split and on another site's scans.
job: pet_performer
size: paper
run_dir: runs/pet_external
data:
  source: data/pet
  external: data/pet-external
variants:
  - {name: internal, data.external: null}
  - name: external
