"""Puts old weights, statistics and Adam's moments into a new agent, so that they mean what they did."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from recurrent_rl.upgrade.job import Job, Refusal
from recurrent_rl.upgrade.settings import completed, is_dqn

MOVED = ("return_normaliser.", "change_normaliser.", "reward_sums")  # old statistics that have another form now
POWERS = {"exp_avg": 1, "exp_avg_sq": 2}  # of the gradient, in Adam's moments


def convert_weights(old: dict[str, Any], agent: Any, script: Any, job: Job) -> dict[str, Any]:
    """Fills in the agent, and returns the state dicts of it and of its optimiser."""
    weights, args = old["agent"], completed(old["args"])
    optimizer = script.make_optimizer(list(agent.parameters()), agent.args)
    slots = state_names(optimizer)  # first, since it takes a step
    kept = {name: x for name, x in weights.items() if not name.startswith(MOVED)}
    kept |= compressed_statistics(kept, agent)
    kept = {name: x for name, x in agent.state_dict().items() if "reward_head." in name} | kept  # new, and all zeros
    load_weights(agent, {renamed(name): reshaped(name, x, agent) for name, x in kept.items()}, job)
    read_inputs_as_before(agent, weights)
    set_reward_units(agent.return_normaliser, weights, args)
    moments = old_moments(old, agent, slots)
    if moments is None:
        job.note("the optimiser starts afresh: the old file holds no state that fits it")
    if is_dqn(args):
        rescale_q_values(agent, moments or {}, args)
    optimizer.state.update(moments or {})
    return {"agent": dict(agent.state_dict()), "optimizer": optimizer.state_dict()}


def renamed(name: str) -> str:
    return "actor.spread" if name == "actor.log_std" else name


def reshaped(name: str, x: Tensor, agent: Any, power: int = -1) -> Tensor:
    """An old tensor in today's form, or with `power` one of its moments. The inputs' compressed copy is new."""
    if name == "actor.log_std":
        return x * 3.0**power
    width, reals = agent.spaces.vector_size, agent.encoder.reals
    if name.endswith("encoder.mix.weight") and x.shape[1] >= width:  # it starts with no effect, and a usual step size
        return torch.cat([x[:, :width], x[:, reals] * (power == 2), x[:, width:]], dim=1)
    return x


def compressed_statistics(weights: dict[str, Tensor], agent: Any) -> dict[str, Tensor]:
    """The inputs' statistics, then those that the compressed copy would have if the inputs were normal."""
    found, reals = {}, agent.encoder.reals
    quantiles = torch.special.ndtri(torch.linspace(0.01, 0.99, 50, dtype=torch.float64))[:, None]
    for name in ("encoder.normaliser.", "target.encoder.normaliser."):
        if len(weights.get(name + "mean", ())) == agent.spaces.vector_size > 0:
            mean, std = weights[name + "mean"], weights[name + "std"]
            sample = (mean + std * quantiles).asinh()[:, reals]
            spread = (sample - sample.mean(0)).square().mean(0).sqrt().clamp(min=1e-18)
            found[name + "mean"] = torch.cat([mean, sample.mean(0).to(mean)])
            found[name + "std"] = torch.cat([std, spread.to(std)])
    return found


def load_weights(agent: Any, weights: dict[str, Tensor], job: Job) -> None:
    new = agent.state_dict()
    misfits = {
        "has no place for": [name for name in weights if name not in new],
        "also needs": [name for name, _ in agent.named_parameters() if name not in weights],
        "has another shape for": [name for name in weights if name in new and weights[name].shape != new[name].shape],
    }
    if found := [f"{how} {', '.join(names)}" for how, names in misfits.items() if names]:
        hint = "" if job.named_script else ". If it is a fork's, give that fork's new file as --script"
        raise Refusal(f"it is of another network: the new one {'; it '.join(found)}{hint}")
    if not all(x.isfinite().all() for name, x in weights.items() if name in dict(agent.named_parameters())):
        raise Refusal("its weights hold NaN or infinity")
    agent.load_state_dict(weights, strict=False)


def read_inputs_as_before(agent: Any, weights: dict[str, Tensor]) -> None:
    """Old networks gave Q-values uncompressed, and saw pictures divided by 255."""
    for name, buffer in agent.named_buffers():
        if name.endswith(".compress"):
            buffer.fill_(False)
        if name.endswith(".brightest"):
            buffer.fill_(255)
    changes = agent.encoder.change_normaliser
    if weights.get("change_normaliser.count"):
        changes.count.copy_(weights["change_normaliser.count"])
        for name in ("mean", "std"):  # PPO had a first row for the levels, and columns beyond the floats
            getattr(changes, name).copy_(torch.atleast_2d(weights[f"change_normaliser.{name}"])[-1, : len(changes.std)])


def set_reward_units(normaliser: Any, weights: dict[str, Tensor], args: dict[str, Any]) -> None:
    """The normaliser takes the level and the unit in which the values were learned."""
    if args.get("reward_scale") or not args.get("norm_reward", True):
        return
    level = float(weights["return_normaliser.mean"]) if args["centre_rewards"] else 0.0
    unit = float(weights["return_normaliser.std"])
    normaliser.mean.fill_(level)
    if unit <= max(1e-6 * abs(level), 1e-17):  # a mere floor: all rewards were alike, and the first other would explode
        return
    normaliser.std.fill_(unit)
    normaliser.recent[:] = normaliser.recent.new_tensor([level, unit])


def state_names(optimizer: torch.optim.Optimizer) -> set[str]:
    """What the optimiser keeps for a parameter."""
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            parameter.grad = torch.zeros_like(parameter)
    optimizer.step()
    names = {name for state in optimizer.state.values() for name in state}
    optimizer.state.clear()
    return names


def old_moments(old: dict[str, Any], agent: Any, slots: set[str]) -> dict[Tensor, Any] | None:
    """The old optimiser's state for each parameter. It numbered the trained ones, in the order of the weights."""
    parameters = {name: x for name, x in agent.named_parameters() if x.requires_grad}
    trained = [name for name in old["agent"] if renamed(name) in parameters]
    groups = old["optimizer"]["param_groups"] if old["optimizer"] else []
    if [len(group["params"]) for group in groups] != [len(trained)]:  # several groups could be in any order
        return None
    moments = {}
    for index, state in old["optimizer"]["state"].items():
        if "axes" in state:  # --whiten kept the moments along other axes
            back = state["axes"].T
            state = state | {"exp_avg": state["exp_avg"] @ back, "exp_avg_sq": state["exp_avg_sq"] @ back.square()}
        if slots - state.keys():
            return None
        state = state | {slot: reshaped(trained[index], state[slot], agent, POWERS[slot]) for slot in slots & {*POWERS}}
        moments[parameters[renamed(trained[index])]] = {name: x for name, x in state.items() if name in slots}
    return moments


def rescale_q_values(agent: Any, moments: dict[Tensor, Any], args: dict[str, Any]) -> None:
    """Takes out two factors that were flags: --huber-delta on normalised rewards, and --value-gain on a head."""
    scale = 1 if args["reward_scale"] else 1 / args["huber_delta"]
    factors = {"advantage": scale, "value": scale * args["value_gain"] / value_gain(agent.actor)}
    for name, factor in factors.items():
        head, target_head = getattr(agent.actor, name), getattr(agent.target.actor, name)
        for parameter in [*head[-1].parameters(), *target_head[-1].parameters()]:
            parameter.detach().mul_(factor)
        # The loss is a squared error. Layers below the heads keep their moments, as the auxiliary loss has a share.
        for layer in head:
            gradient_factor = scale**2 / factor if layer is head[-1] else scale**2
            for state in (moments.get(parameter, {}) for parameter in layer.parameters()):
                for slot in state.keys() & POWERS:
                    state[slot] = state[slot] * gradient_factor ** POWERS[slot]


def value_gain(actor: Any) -> float:
    """The script's own factor on the value head."""
    q = actor(torch.zeros(1, actor.value[0].in_features), SimpleNamespace(mask=torch.tensor(True)))
    return torch.autograd.grad(q[0, 0, 0], actor.value[-1].bias)[0].item()
