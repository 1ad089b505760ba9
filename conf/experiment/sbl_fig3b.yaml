# @package _global_
# Fig. 3b of the SBL paper, at condition numbers of 1 and 100.
defaults:
  - sbl_fig3a
  - _self_
command: evaluate
sweep:
  kappa: [1, 100]
plot: iteration
