# @package _global_
# EM-LAMP-SBL as printed: only A_t and B_t learn, layer by layer, on the MSE.
model:
  name: lamp_sbl_paper
  tied: false
  learn_A: true
  learn_B: true
  start: paper
training:
  steps: 300
  joint_steps: 0
  matrix_lr: 0.12
  loss: mse
