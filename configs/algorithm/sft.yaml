defaults: [grpo, _self_]

name: sft
loss: cross_entropy
advantage: none
importance_cap: null
