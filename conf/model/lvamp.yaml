# @package _global_
# VAMP told the prior and the noise, with four learned scalars per layer.
model:
  name: lvamp
  tied: false
training:
  steps: 50
  joint_steps: 200
  lr: 0.02
