# The settings of the first character RNNs: 100 tanh nodes, Adagrad, clipping by value, a 25-character window.
# It has not helped on any measured task; it serves as a baseline.
data:
  train: ../growable/**/*.py

layers:
  hidden: {width: 100, cell: tanh}

training:
  optimizer: adagrad
  learning_rate: 0.1
  clip: {value: 5}
  window: 25
  batch: 32   # the original's is 1, which underuses the CPU
  dropout: 0
