# The recipe of Patel et al. (2023), without our changes. docs/method.md lists them.
intensity:
  suv_scale: linear
performer:
  network:
    local_ct: false
score:
  kind: kde
growing:
  basis: suv
  share_of_threshold: 0
