defaults: [grpo, _self_]

name: sapo
loss: sapo
average: samples
updates_per_step: 2
