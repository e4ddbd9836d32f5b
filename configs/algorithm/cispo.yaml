defaults: [grpo, _self_]

name: cispo
loss: cispo
clip_low: 1.0  # no lower bound
clip_high: 4.0
updates_per_step: 2
