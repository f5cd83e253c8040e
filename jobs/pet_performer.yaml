# Whole-body PET/CT: shard, both VQ-GANs, tokenise, Performer, calibrate, detect, evaluate, report.
# Any key of docs/settings.md can be set here, or as key=value on the command line.
job: pet_performer
size: paper
method: default
run_dir: runs/pet_performer
data:
  source: data/pet
