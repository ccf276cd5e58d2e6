"""Edits that make forks of the scripts: honest ones that the audit must pass, and faults that it must catch."""

import re

from helpers import python

from recurrent_rl.audit.lab import ROOT, SCRIPTS

PPO, MASKED, WHOLESEQ, DQN = SCRIPTS


def write_fork(script, edits, path):
    """`edits` alternates old and new text. Old text that is not in the script exactly once is an error."""
    source = (ROOT / f"{script}.py").read_text()
    for old, new in zip(edits[::2], edits[1::2], strict=True):
        assert source.count(old) == 1, f"this edit no longer applies to {script}.py: {old!r}"
        source = source.replace(old, new)
    path.write_text(source)
    return path


def run_audit(path, *options):
    return python(
        "-m", "pytest", "-q", "--tb=no", "-rN", "-p", "no:cacheprovider", f"--script={path}", *options, cwd=ROOT
    )


def recipes():
    """{title: edits} for the recipes in docs/forking.md. A python block replaces Memory; a diff is applied."""
    source, found = (ROOT / f"{PPO}.py").read_text(), {}
    for section in (ROOT / "docs" / "forking.md").read_text().split("\n## Recipe: ")[1:]:
        edits = found[section.splitlines()[0]] = []
        for kind, block in re.findall(r"(?s)```(python|diff)\n(.*?)```", section):
            if kind == "python":
                edits += [source[source.index("class Memory") :].split("\n\n\n")[0], block.rstrip()]
            for hunk in re.split(r"(?m)^@@.*\n", block) if kind == "diff" else []:
                edits += ["".join(line[1:] for line in hunk.splitlines(True) if line[0] != other) for other in "+-"]
    return found


RECIPES = recipes()
GRU, ATTENTION, SEPARATE, PRIVILEGED = RECIPES.values()
HONEST = {
    "unchanged": (),
    **RECIPES,
    "encoder": (
        "self.mix = linear(spaces.vector_size + spaces.previous_size + size * len(spaces.images), size)",
        "width = spaces.vector_size + spaces.previous_size + size * len(spaces.images)\n"
        "        self.mix = nn.Sequential(linear(width, 96), nn.LayerNorm(96), nn.GELU(), linear(96, size))",
    ),
    "extra loss": ("return masked_mean(loss,", "return masked_mean(loss + 1e-3 * features.square().mean(-1),"),
}

WIPE = "_restart(self.agent, next_state, ~valid)"
MEAN = "torch.where(valid, x, 0).flatten(-valid.ndim).sum(-1) / valid.sum().clamp(min=1)"
MOVE = "        agent.move_normaliser(rollout.inputs.vector[rollout.valid])\n"
STATE = 'self.arrays.read(["state"], rows[0], env)[0]'

# Fault: the scripts to plant it in, part of the name of a check that must fail, and the edits.
FAULTS = {
    "padding in a mean": ([PPO, DQN], "padding_changes", MEAN, "x.flatten(-valid.ndim).mean(-1)"),
    "padding in a mean's count": ([WHOLESEQ], "padding_changes", "/ valid.sum().clamp(min=1)", "/ valid.numel()"),
    "idle steps in the advantage's mean": ([PPO], "standardised", "moments(x[valid])", "moments(x.flatten(0, 1))"),
    "stored state scrambled": (
        [PPO, DQN],
        "step_by_step",
        "state = state.transpose(0, 1)",
        "state = state.reshape(state.shape[1], state.shape[0], -1)",
    ),
    "sequence starts from zero": ([PPO, WHOLESEQ], "replayed", "batch.state[0]", "0 * batch.state[0]"),
    "window starts from zero": ([DQN], "step_by_step", STATE, f"0 * {STATE}"),
    "memory leaks across episodes": ([PPO, DQN], "within_its_episode", WIPE, "next_state"),
    "previous action leaks across episodes": ([PPO], "within_its_episode", "reward) * valid[:, None]", "reward)"),
    "memory is never carried": ([PPO], "step_by_step", WIPE, "0 * next_state"),
    "normaliser moves before learning": (
        [PPO],
        "replayed",
        *(MOVE, ""),
        *("        metrics = update(", MOVE + "        metrics = update("),
    ),
    "time limit taken as an ending": (
        [PPO, DQN],
        "bootstrapped or targets_match",
        "return reward, self.terminated",
        "return reward, ended",
    ),
    "termination bootstrapped": ([PPO], "bootstrapped", " * ~rollout.terminated", ""),
    "GAE runs past a truncation": ([PPO], "advantages_match", "later) * rollout.valid[t]", "later)"),
    "reset step stored as a transition": (
        [PPO],
        "no_transition",
        "reward, terminated, valid, episode_start))",
        "reward, terminated, valid | True, episode_start))",
    ),
    "reset step trained from the replay": (
        [DQN],
        "no_transition",
        "(t < stop)",
        "(t <= stop)",
    ),
    "steps trained twice": (
        [PPO],
        "once_an_epoch",
        "torch.randperm(len(first))",
        "torch.randint(len(first), (len(first),))",
    ),
    "the same order each epoch": ([PPO], "once_an_epoch", "torch.randperm(len(first))", "torch.arange(len(first))"),
    "the remainder is dropped": (
        [PPO],
        "once_an_epoch",
        "torch.randperm(len(first)).numpy()",
        "torch.randperm(len(first)).numpy()[len(first) % args.num_minibatches :]",
    ),
    "short sequences weigh more": ([WHOLESEQ], "weighs_the_same", "loss * part.loss_weight", "loss"),
    "unbounded padding": ([WHOLESEQ], "padding_is_bounded", " or 2 * length[sequence] < length[groups[-1][0]]", ""),
    "entropy never falls": ([PPO], "entropy_falls", "args.ent_coef * entropy", "(args.ent_coef or 0.5) * entropy"),
    "value clipping starves the critic": ([PPO], "starved", "clip_vloss: bool = False", "clip_vloss: bool = True"),
    "only the last minibatch is logged": (
        [PPO],
        "logged_losses",
        "steps @ table",
        "steps.sum() * table[-1]",
    ),
    "update uses another step's mask": ([MASKED], "own_mask", "batch.inputs.mask,", "batch.inputs.mask.roll(1, 0),"),
    "a finite fill": (
        [MASKED],
        "own_mask",
        "self.allowed.shape), -math.inf)",
        "self.allowed.shape), self.net(features).unflatten(-1, self.allowed.shape) - 1e8)",
    ),
    "evaluation ignores the mask": (
        [MASKED, DQN],
        "no_illegal",
        "return self.actor.act(features, inputs.mask",
        "return self.actor.act(features, inputs.mask | True",
    ),
    "a final state's empty mask is refused": ([MASKED], "no_illegal", "if (empty & valid).any():", "if empty.any():"),
    "a live step's empty mask is accepted": ([MASKED], "bad_mask", "if (empty & valid).any():", "if False:"),
    "a mask of the wrong shape is accepted": (
        [MASKED],
        "bad_mask",
        "else rows[env])",
        "else rows[env])[: flat.shape[1]]",
    ),
    "simplex error": (
        [PPO],
        "peaked",
        "self.logits(features).log_softmax(-1)",
        "self.logits(features).softmax(-1).log()",
    ),
    "DQN target ignores the mask": (
        [DQN],
        "illegal_actions",
        "q.argmax(-1)",
        "agent.actor(features, batch.inputs.mask | True).argmax(-1)",
    ),
    "illegal actions in the dueling mean": ([DQN], "illegal_actions", "torch.where(mask, advantage, 0)", "advantage"),
    "exploration ignores the mask": (
        [DQN],
        "no_illegal",
        "inputs.mask, noise, epsilon",
        "inputs.mask | True, noise, epsilon",
    ),
    "loss logged as 0": (
        [DQN],
        "logged_loss",
        "_means(sums) |",
        '{"losses/td_loss": 0.0} | _means(sums) |',
    ),
    "target from the wrong state": ([DQN], "targets_match", "value, target).roll(-1, 0)", "value, target)"),
    "burn-in crosses the episode's start": (
        [DQN],
        "burn_in",
        "start - self.args.burn_in, first",
        "start - self.args.burn_in, 0",
    ),
    "first steps are never trained": ([DQN], "burn_in", "(start <= t)", "(begin + self.args.burn_in <= t)"),
    "overwritten steps are sampled": (
        [DQN],
        "longer_than",
        '["first"][episode, env].clip(min=oldest)',
        '["first"][episode, env]',
    ),
    "periods that multiply": (
        [DQN],
        "periods",
        "clock.times_due(args.target_network_frequency)",
        "clock.step % args.target_network_frequency == clock.step % args.train_frequency == 0",
    ),
    "warm-up larger than the buffer": ([DQN], "warm_up", "(args.learning_starts or 0) > args.buffer_size", "False"),
    "normaliser not saved": (
        [PPO, DQN],
        "same_policy",
        'self.register_buffer("mean", torch.zeros(shape))',
        'self.register_buffer("mean", torch.zeros(shape), persistent=False)',
    ),
    "neighbouring seeds share envs": (
        [PPO],
        "seed_fixes",
        "int(np.random.SeedSequence(keys).generate_state(1)[0] >> 2)",
        "sum(keys)",
    ),
    "actions outside the space": ([PPO], "inside_their_space", "self.low), self.high)", "self.low), np.inf)"),
    "no previous action looks like action 0": (
        [PPO],
        "no_previous_action",
        "previous[:, 0] = 1",
        "previous[:, 0] = 0",
    ),
    "entropy's sign": ([PPO], "entropy_is", "- args.ent_coef", "+ args.ent_coef"),
    "no clipping": ([PPO], "surrogate", "batch.advantage * clipped_ratio", "batch.advantage * ratio"),
    "the critic's gradient stops at its head": (
        [PPO],
        "that_of_the_loss",
        "critic(features)",
        "critic(features.detach())",
    ),
    "a wrong action scale": ([PPO], "span", "self.origin + self.unit *", "self.origin + 0.5 * self.unit *"),
    "a frozen normaliser": ([PPO], "are_normalised", MOVE, ""),
    "the normaliser's move changes the policy": (
        [PPO, DQN],
        "only_the_optimiser",
        "self.encoder.undo_move(old)",
        "pass",
    ),
    "correlated noise scored as independent": (
        [PPO],
        "as_they_were",
        "exact_noise: bool = True",
        "exact_noise: bool = False",
    ),
    "Gumbel noise upside down": ([PPO], "unlikely_choices", "(features) + noise).argmax", "(features) - noise).argmax"),
    "a floor under every deviation": ([PPO, DQN], "observations_unit", "floor=0.1 * self", "floor=0.1 + self"),
    "clipped rewards": (
        [PPO],
        "their_order",
        "rollout.reward / normaliser.std",
        "(rollout.reward / normaliser.std).clamp(-10, 10)",
    ),
    "a learning rate that never falls": (
        [PPO, DQN],
        "rate_follows",
        "args.learning_rate) * left)",
        "args.learning_rate))",
    ),
    "the critic's lambda is the policy's": (
        [PPO],
        "advantages_match",
        "gamma, value_lambda)",
        "gamma, args.gae_lambda)",
    ),
    "each rollout scales its own changes": ([PPO], "scale_of_all", "if args.steady_aux else None", "if 0 else None"),
    "moments left along old axes": ([PPO], "whitened_steps", 'state["exp_avg"] @ turn,', 'state["exp_avg"],'),
    "epsilon never falls": ([DQN], "epsilon", "[args.start_e, args.end_e]", "[args.start_e, args.start_e]"),
    "targets run on through random actions": ([DQN], "random_action", "batch.explored & args", "~batch.present & args"),
    "importance weights dropped": ([DQN], "huber", "batch.weight * nn", "nn"),
    "windows moved inside their episode": (
        [DQN],
        "equally_often",
        "        start, stop = start.clip(",
        "        start = start.clip(first, np.maximum(last - length, first))\n        start, stop = start.clip(",
    ),
    "a GRU that ignores its state": ([PPO], "step_by_step", *GRU, "x, state.transpose(0, 1).contiguous())[0]", "x)[0]"),
    "attention that stores its steps in reverse": (
        [PPO],
        "step_by_step",
        *ATTENTION,
        "[state[:, 1:], x[:, None]]",
        "[x[:, None], state[:, :-1]]",
    ),
    "two LSTMs with their states swapped": (
        [PPO],
        "step_by_step",
        *SEPARATE,
        "core(x, state[:, i])",
        "core(x, state[:, 1 - i])",
    ),
    "a privileged critic with the wrong last step": (
        [PPO],
        "advantages_match",
        *PRIVILEGED,
        "last_features, runner.inputs)",
        "last_features, steps[-1][0])",
    ),
}
