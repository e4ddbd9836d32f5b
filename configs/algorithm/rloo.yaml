defaults: [grpo, _self_]

name: rloo
advantage: leave_one_out
average: sums
