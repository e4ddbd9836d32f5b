defaults: [grpo, _self_]

name: dr_grpo
advantage: centred
average: max_tokens
