# @package _global_
# python evaluate.py experiment=sbl_fig3c: Fig. 3c of the SBL paper, where the solvers are given a matrix with an error.
defaults:
  - sbl_fig3b
  - _self_
problem:
  mismatch: 0.041
