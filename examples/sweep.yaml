# wandb sweep examples/sweep.yaml, then run the `wandb agent` command that it prints.
program: ppo_lstm.py
method: random
metric:
  name: eval_return_mean
  goal: maximize
parameters:
  seed:
    values: [1, 2, 3]
  learning-rate:
    distribution: log_uniform_values
    min: 0.0003
    max: 0.003
  bptt-len:
    values: [8, 16, 32]
command:
  - ${env}
  - ${interpreter}
  - ${program}
  - --env-id=LunarLanderNoVel-v2
  - --track
  - ${args_no_boolean_flags} # a true value becomes a bare flag, and a false one is left out
