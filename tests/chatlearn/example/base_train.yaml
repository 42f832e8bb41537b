lr: 1e-4
adam_beta2: 0.95
clip_grad: 0.5
weight_decay: 0.01
lr_decay_style: constant
