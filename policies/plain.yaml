# A plain two-layer LSTM. Like the other examples, it learns this project's own source, so that
# `growable run plain` works in a fresh checkout. Point `train` at a text of yours.
# It has not been measured against one layer: it is a starting point for your own edits.
data:
  train: ../growable/**/*.py

layers:
  lower: {width: 192}
  upper: {width: 192}
