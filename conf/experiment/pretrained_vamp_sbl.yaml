# @package _global_
# python train.py experiment=pretrained_vamp_sbl: the fast layers of unfold.recover.
defaults:
  - override /problem: mixture
  - override /model: vamp_sbl
model:
  tied: true
  hidden: 64
layers: 20
training:
  batch_size: 64
  steps: 0
  joint_steps: 5000
  patience: 5000
  lr: 0.01
  earlier_weight: 0.12
  validate_every: 500
  validation_size: 9600
