# A list, one item per line. Put your own names.txt next to the policies directory.
# Measured on: 32,000 first names; see docs/benchmarks.md.
data:
  train: ../names.txt
  mode: lines

layers:
  lower: {width: 128}
  upper: {width: 128}
