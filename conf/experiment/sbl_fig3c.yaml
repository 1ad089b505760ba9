# @package _global_
# Fig. 3c of the SBL paper, where the solvers are given a matrix with an error.
defaults:
  - sbl_fig3b
  - _self_
command: evaluate
problem:
  mismatch: 0.041
