# @package _global_
# The share of vectors recovered, against M / N and sparsity.
command: evaluate
problem:
  "n": 200
  snr_db: 60
  exact_count: true
  metrics: [success]
methods:
  - recover
  - {method: vamp, iterations: 50, step: 0.8, every: 50}
  - {method: uamp_sbl, iterations: 200, every: 200}
  - {method: omp, every: 1000}
bounds: []
sweep:
  m: [20, 40, 60, 80, 100, 120, 140, 160, 180]
  activity: [0.02, 0.06, 0.1, 0.14, 0.18, 0.22, 0.26, 0.3, 0.34, 0.38, 0.42, 0.46]
trials: 40
