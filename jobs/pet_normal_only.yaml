# Training on all scans, and on those alone that are known to be lesion-free.
job: pet_performer
size: paper
run_dir: runs/pet_normal_only
data:
  source: data/pet
variants:
  - name: all_scans
  - {name: lesion_free, data.normal_only: true}
