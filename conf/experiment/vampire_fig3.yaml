# @package _global_
# Fig. 3 of the VAMPire paper, SER against outer iteration.
# The paper takes trials=1000000, which wants a GPU.
defaults:
  - override /problem: ternary
command: evaluate
problem:
  redraw: true
methods:
  - vampire
  - {method: vamp, normalise: false}
  - ep
  - {method: seq_vampire, schedule: natural, label: natural}
  - {method: seq_vampire, schedule: random, label: random}
  - {method: seq_vampire, schedule: ascending, label: ascending}
  - {method: seq_vampire, schedule: descending, label: descending}
iterations: 10
trials: 10000
