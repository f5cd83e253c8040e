# Whole-body PET, with or without CT: a small U-Net that learns from made-up lesions, and scores a scan in one pass.
# Any key of docs/settings.md can be set here, or as key=value on the command line.
job: pet_unet
size: paper
run_dir: runs/pet_unet
data:
  source: data/pet
