defaults: [grpo, _self_]

name: distillation
advantage: none
teacher_coef: 1.0
