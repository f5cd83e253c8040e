# The OCT paper's baselines and its own model, all scored by their mean L1 error.
job: oct_baseline
size: paper
run_dir: runs/oct_baselines
data:
  source: data/oct
variants:
  - {name: vit, method: vit}
  - {name: convnext, method: convnext}
  - {name: vae, method: vae}
  - {name: vq_vae, job: oct_vqgan, method: paper, vqgan: {triplets.enabled: false, loss: {roi: 0, lpips: 0, adversarial: 0}}}
  - {name: vq_gan, job: oct_vqgan, method: default, score.kind: l1, vqgan: {triplets.enabled: false, loss.roi: 0}}
  - {name: f_anogan, method: f_anogan}
  - {name: paper, job: oct_vqgan, method: paper}
