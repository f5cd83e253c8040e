# Fits within five minutes on two cores.
outline:
  training: {steps: 2400, batch_size: 8}
resources:
  all: {cpus_per_rank: 2, memory_gb_per_rank: 4, minutes: 60}
