# For a detector that has no folder of its own here.
resources:
  all: {cpus_per_rank: 2, memory_gb_per_rank: 4, minutes: 60}
