# @package _global_
# VAMP with a learned M-step: a dozen scalars per layer, which serve any matrix.
model:
  name: vamp_sbl
  tied: false
  hidden: 0  # units of a controller that sets the scalars for each vector
  neighbours: 0
  profile: false
training:
  steps: 50
  joint_steps: 300
