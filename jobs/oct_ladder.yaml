# The OCT paper's losses one by one, and then our changes.
job: oct_vqgan
size: paper
run_dir: runs/oct_ladder
data:
  source: data/oct
variants:
  - {name: vq_gan, method: default, score.kind: l1, vqgan: {triplets.enabled: false, loss.roi: 0}}
  - {name: triplet, method: paper, vqgan.loss.roi: 0}
  - {name: roi, method: paper}
  - {name: default, method: default}
