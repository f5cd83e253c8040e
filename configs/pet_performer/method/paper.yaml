# The recipe of Patel et al. (2023), without our changes. docs/method.md lists them.
performer:
  network:
    local_ct: false
score:
  kind: kde
  outline_mm: 0
  unet: false
suspects:
  enabled: false
growing:
  basis: suv
  peak: voxel
  share_of_threshold: 0
  whole_from_mm: null
