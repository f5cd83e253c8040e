# The PET paper's six kernels by three epsilons. All share one model and one set of healed sequences.
job: pet_performer
size: paper
run_dir: runs/pet_kernels
data:
  source: data/pet
method: paper
growing.basis: none
sweep:
  score.kernel: [gaussian, tophat, epanechnikov, exponential, linear, cosine]
  score.epsilon: [0.025, 0.05, 0.1]
