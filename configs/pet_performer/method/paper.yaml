# The recipe of Patel et al. (2023), without our changes. docs/method.md lists them.
performer:
  network:
    local_ct: false
score:
  kind: kde
  surprise_weight: 0
  atlas_weight: 0
  outline_mm: 0
suspects:
  enabled: false
growing:
  basis: suv
  peak: voxel
  share_of_threshold: 0
