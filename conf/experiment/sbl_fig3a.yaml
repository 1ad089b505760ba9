# @package _global_
# Fig. 3a of the SBL paper, NMSE against iteration at a condition number of 1.
command: evaluate
problem:
  kappa: 1
methods:
  - amp_sbl
  - save_sbl
  - {model: lamp_sbl_paper, layers: 25}
  - {model: lamp_sbl, layers: 25}
iterations: 100
bounds: [oracle]
trials: 10000
target_db: -15
