# @package _global_
# SBL with the exact posterior and a learned M-step, for coherent matrices.
model:
  name: exact_sbl
  tied: true
  hidden: 0
  start: whitened
training:
  batch_size: 16
  steps: 0
  joint_steps: 200
  earlier_weight: 0.02
  validation_size: 200
