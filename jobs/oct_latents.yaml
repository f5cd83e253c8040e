# The OCT paper's plot of scores and its t-SNE of latents, without and with its losses.
job: oct_vqgan
size: paper
run_dir: runs/oct_latents
data:
  source: data/oct
method: paper
embed: true
variants:
  - {name: vq_gan, method: default, score.kind: l1, vqgan: {triplets.enabled: false, loss.roi: 0}}
  - name: paper
