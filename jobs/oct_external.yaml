# One model and its thresholds, tested on its own test split and on another site's scans, with any masks.
job: oct_vqgan
size: paper
run_dir: runs/oct_external
data:
  source: data/oct
  external: data/oct-external
method: paper
variants:
  - {name: internal, data.external: null}
  - name: external
