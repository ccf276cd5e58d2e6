"""Under torchrun: each script's gradient on a batch, by one process and by two that hold uneven parts of it."""

import os
from dataclasses import replace

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_map_only

from recurrent_rl.audit.lab import ROOT, SCRIPTS, Lab, load


def gradient(lab, batch):
    optimizer, args = torch.optim.SGD(lab.trained(), lr=0), replace(lab.args, max_grad_norm=0.3)
    if lab.replay:
        lab.replay.sample = lambda: batch
        lab.script.update(lab.agent, optimizer, lab.replay, args)
    else:
        lab.script.update(lab.agent, optimizer, batch, args)
    return torch.cat([p.grad.flatten() for p in lab.trained()])


def own_part(batch):
    columns = slice(1, None) if int(os.environ["RANK"]) else slice(1)
    return tree_map_only(torch.Tensor, lambda x: x[:, columns], batch)


if __name__ == "__main__":
    cases = {}
    for name in SCRIPTS:
        own = dict(ppo=dict(num_minibatches=1, update_epochs=1))
        lab = Lab(load(ROOT / f"{name}.py"), env="Paid", env_kwargs={"lengths": [4, 3]}, **own)
        rollout = lab.collect(9)
        batch = lab.sample() if lab.replay else lab.make_batch(rollout)
        cases[name] = lab, batch, gradient(lab, batch)
    dist.init_process_group("gloo")
    gradients = {name: (alone, gradient(lab, own_part(batch))) for name, (lab, batch, alone) in cases.items()}
    if dist.get_rank() == 0:
        torch.save(gradients, "gradients.pt")
    dist.destroy_process_group()
