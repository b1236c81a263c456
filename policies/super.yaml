# A few super nodes read everything before them and feed every node after them, sparse layers included.
# It has not helped on any measured task. On War and Peace it tied with the same layers without it.
data:
  train: ../growable/**/*.py

layers:
  lower: {width: 512, wiring: local, fan_in: 96}
  hub: {width: 16, super: true}
  upper: {width: 512, wiring: local, fan_in: 96}
