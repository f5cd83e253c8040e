# Retinal OCT, the anatomy-aware VQ-GAN: shard, resample, train, calibrate, detect, evaluate, report.
# Any key of docs/settings.md can be set here, or as key=value on the command line.
job: oct_vqgan
size: paper
method: default
run_dir: runs/oct_vqgan
data:
  source: data/oct
