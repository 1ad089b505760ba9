# @package _global_
# Fig. 4 of the VAMPire paper, SER against inner iteration.
# A parallel iteration counts as N = 100 inner ones. The paper takes trials=1000000, which wants a GPU.
defaults:
  - override /problem: ternary
command: evaluate
problem:
  redraw: true
methods:
  - {method: vampire, iterations: 4, stride: 100}
  - {method: vamp, normalise: false, iterations: 4, stride: 100}
  - {method: seq_vampire, schedule: minv, label: minv}
  - {method: seq_vampire, schedule: maxv, label: maxv}
  - {method: seq_vampire, schedule: rv, label: rv}
  - {method: seq_vampire, schedule: minv+maxv, label: minv+maxv}
  - {method: seq_vampire, schedule: rv+minv, label: rv+minv}
iterations: 400
every: 5
trials: 5000
