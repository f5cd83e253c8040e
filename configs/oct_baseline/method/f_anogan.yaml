baseline:
  training: {learning_rate: 2e-4, final_learning_rate: 1e-4, betas: [0.5, 0.9]}
