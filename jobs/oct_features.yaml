# Retinal OCT, the detector on pretrained features: shard, flatten, memorise, train, calibrate, detect, evaluate, report.
# Any key of docs/settings.md can be set here, or as key=value on the command line.
job: oct_features
size: paper
run_dir: runs/oct_features
data:
  source: data/oct
