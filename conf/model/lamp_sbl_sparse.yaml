# @package _global_
# AMP-SBL with one B for all layers and exact zeros in x, so that a layer costs k N for k non-zeros.
model:
  name: lamp_sbl_sparse
  tied: false
  tied_matrices: true
  ridge: 1.0  # where the learned ridge of B starts
  cut: 0.3  # gains below this become exactly 0
training:
  steps: 0
  joint_steps: 500
  lr: 0.1
  earlier_weight: 0.02  # the last layers decide the ridge
