# Each node of `wide` reads its 192 nearest neighbours, so its cost grows with width, not width squared.
# It has not helped on any measured task. On War and Peace a dense layer with as many parameters did better.
data:
  train: ../growable/**/*.py

layers:
  wide: {width: 2048, wiring: local, fan_in: 192}
  mixer: {width: 128}   # dense, so that it mixes distant nodes
