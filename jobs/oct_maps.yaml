# The OCT paper's four kinds of map, from one model. It needs test scans with masks.
job: oct_vqgan
size: paper
run_dir: runs/oct_maps
data:
  source: data/oct
method: paper
variants:
  - {name: l1, score.ssim_share: 0}
  - {name: mse, score: {ssim_share: 0, error: squared}}
  - {name: ssim, score.ssim_share: 1}
  - name: l1+ssim
