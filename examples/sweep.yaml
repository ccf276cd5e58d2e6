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
    values: [32, 64, 128]
  anneal-lr:
    values: [true, false] # passed as --anneal-lr=True or --anneal-lr=False
command:
  - ${env}
  - ${interpreter}
  - ${program}
  - --env-id=LunarLanderNoVel-v2
  - --track
  - ${args}
