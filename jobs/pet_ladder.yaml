# The PET paper's ablation, and then each of our changes. Every rung adds to the one before it.
job: pet_performer
size: paper
run_dir: runs/pet_ladder
data:
  source: data/pet
variants:
  - name: transformer
    method: paper
    performer.network.use_ct: false
    sampling: {sequences: 1, decodes: 1}
    score.kind: residual
    growing.basis: none
  - name: ct
    method: paper
    sampling: {sequences: 1, decodes: 1}
    score.kind: residual
    growing.basis: none
  - name: kde
    method: paper
    growing.basis: none
  - name: growing
    method: paper
  - name: tail_score
    method: paper
    score.kind: tail
    growing: &on_excess {basis: excess, share_of_threshold: 0.5}
  - name: surprise
    method: paper
    score: {kind: tail, surprise_weight: 0.5}
    growing: *on_excess
  - name: atlas
    method: paper
    score: {kind: tail, surprise_weight: 0.5, atlas_weight: 0.33}
    growing: *on_excess
  - name: outline
    method: generative
    growing.peak: voxel
    performer.network.local_ct: false
    suspects.enabled: false
  - name: interpolated_peak
    method: generative
    performer.network.local_ct: false
    suspects.enabled: false
  - name: local_ct+suspects
    method: generative
  - name: unet
    method: default
    data.require_ct: true
