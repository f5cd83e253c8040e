# The recipe of arXiv:2604.22139, without our changes. docs/method.md lists them.
vqgan:
  triplets:
    roi: anchor
score:
  kind: l1
