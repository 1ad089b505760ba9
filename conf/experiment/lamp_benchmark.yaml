# @package _global_
# The comparison of Borgerding, Schniter and Rangan, 250x500 at 40 dB.
command: evaluate
problem:
  m: 250
  "n": 500
  snr_db: 40
methods:
  - vamp
  - pretrained
  - recover
  - {model: vamp_sbl, layers: 10}
  - {model: lamp_sbl, layers: 10}
  - {model: lvamp, layers: 6}
  - {model: lamp, layers: 6}
  - {model: alista, layers: 6}
  - {model: lista, layers: 6}
  - uamp_sbl
  - amp
  - {method: fista, iterations: 400}
  - {method: ista, iterations: 5000, every: 10}
  - omp
trials: 1000
target_db: -35
