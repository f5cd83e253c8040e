# One baseline of the PET paper. method: dense_ae, spatial_ae, vae, ssim_ae, f_anogan or z_score.
# Any key of docs/settings.md can be set here, or as key=value on the command line.
job: pet_baseline
size: paper
method: dense_ae
run_dir: runs/pet_baseline
data:
  source: data/pet
