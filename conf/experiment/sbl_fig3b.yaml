# @package _global_
# python evaluate.py experiment=sbl_fig3b: Fig. 3b of the SBL paper, at condition numbers of 1 and 100.
defaults:
  - sbl_fig3a
  - _self_
sweep:
  kappa: [1, 100]
plot: iteration
