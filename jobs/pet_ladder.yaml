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
    growing: {basis: excess, share_of_threshold: 0.5}
  - name: log_scale+local_ct
    method: default
    score: {atlas_weight: 0, outline_mm: 0}
    suspects.enabled: false
  - name: atlas
    method: default
    score.outline_mm: 0
    suspects.enabled: false
  - name: outline
    method: default
    suspects.enabled: false
  - name: suspects
    method: default
