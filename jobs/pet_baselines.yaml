# The PET paper's baselines, each autoencoder without and with CT, and then the Performer and the U-Net.
job: pet_baseline
size: paper
run_dir: runs/pet_baselines
data:
  source: data/pet
variants:
  # Here CT serves registration alone.
  - {name: z_score, method: z_score, baseline.use_ct: true}
  - {name: dense_ae, method: dense_ae}
  - {name: dense_ae+ct, method: dense_ae, baseline.use_ct: true}
  - {name: spatial_ae, method: spatial_ae}
  - {name: spatial_ae+ct, method: spatial_ae, baseline.use_ct: true}
  - {name: dense_vae, method: vae}
  - {name: dense_vae+ct, method: vae, baseline.use_ct: true}
  - {name: ssim_ae, method: ssim_ae}
  - {name: ssim_ae+ct, method: ssim_ae, baseline.use_ct: true}
  - {name: f_anogan, method: f_anogan}
  - {name: paper, job: pet_performer, method: paper}
  - {name: default, job: pet_performer, method: default, data.require_ct: true}
  - {name: unet, job: pet_unet, data.require_ct: true}
