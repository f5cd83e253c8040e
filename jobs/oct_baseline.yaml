# One baseline of the OCT paper. method: vit, convnext, vae or f_anogan. Its VQ-VAE and VQ-GAN are in oct_baselines.yaml.
# Any key of docs/settings.md can be set here, or as key=value on the command line.
job: oct_baseline
size: paper
method: vae
run_dir: runs/oct_baseline
data:
  source: data/oct
