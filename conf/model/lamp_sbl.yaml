# @package _global_
# AMP-SBL with learned A_t and B_t, and a learned M-step.
model:
  name: lamp_sbl
  tied: false
  tied_matrices: false
  learn_A: true
  learn_B: true
  ridge: 0.1  # where the learned ridge of B_t starts
  neighbours: 0  # the M-step pools this far on the grid
  profile: false  # the M-step uses the examples' variance profile
training:
  steps: 100
  joint_steps: 400
