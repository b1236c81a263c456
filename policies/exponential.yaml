# Sparse wiring with the cost of `local`, but with some long-range connections.
# It has not helped on any measured task. On War and Peace it tied with local wiring, behind a dense layer.
data:
  train: ../growable/**/*.py

layers:
  wide: {width: 2048, wiring: exponential, fan_in: 192}
