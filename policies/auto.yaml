# The autopilot chooses the architecture. `growable log auto` lists its edits; `growable pin auto` writes the result here.
# Measured to help on: War and Peace, where it matched the best fixed size at training times from seconds to minutes.
data:
  train: ../growable/**/*.py

layers: auto
autopilot: {max_parameters: 5M}
