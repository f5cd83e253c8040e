# For a detector that has no folder of its own here.
field_of_view:
  shape: [80, 56, 120]
resources:
  all: {cpus_per_rank: 2, memory_gb_per_rank: 4, minutes: 60}
