# For a detector that has no folder of its own here.
field_of_view:
  shape: [40, 28, 80]
logging:
  validations: 4
resources:
  all: {cpus_per_rank: 1, memory_gb_per_rank: 2, minutes: 30}
