# The OCT paper's three kinds of triplet, without the ROI's weight.
job: oct_vqgan
size: paper
run_dir: runs/oct_triplets
data:
  source: data/oct
method: paper
vqgan.loss.roi: 0
variants:
  - {name: anchor_alone_reconstructed, vqgan.triplets.reconstruct: anchor}
  - {name: same_patient, vqgan.triplets.positive: same_patient}
  - name: other_patient
