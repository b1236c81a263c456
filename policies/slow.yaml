# A slow layer reads the mean of the last 8 characters' inputs and holds its output for the next 8.
# Measured to help on: Python's source, where after two minutes it beat a dense layer in its place, and one wide layer.
data:
  train: ../growable/**/*.py

layers:
  lower: {width: 128}
  drift: {width: 256, every: 8}
  upper: {width: 128}   # reads both lower and drift

training:
  window: 128   # backpropagation through time must span the longest dependency
