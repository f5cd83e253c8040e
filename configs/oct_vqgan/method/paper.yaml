# The recipe of arXiv:2604.22139, without our changes. docs/method-oct.md lists them.
vqgan:
  triplets:
    roi: anchor
score:
  kind: l1
