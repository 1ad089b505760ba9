# @package _global_
# The printed crossovers against the bounded one, on Gaussian non-zeros.
command: evaluate
problem:
  m: 50
  "n": 100
methods:
  - {method: ep, negative: keep, label: ep keep}
  - {method: vampire, crossover: vampire, label: vampire printed}
  - {method: seq_vampire, crossover: vampire, label: seq_vampire printed}
  - vampire
  - seq_vampire
sweep:
  snr_db: [20, 30, 40, 50]
iterations: 50
every: 50
trials: 1000
