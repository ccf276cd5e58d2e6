"""Faults to plant in the scripts, each of which the audit must catch."""

from forks import (
    ATTENTION,
    DQN,
    FIRST_STATE,
    GRU,
    MASKED,
    PPO,
    PRIVILEGED,
    RECIPES,
    SEPARATE,
    WHOLESEQ,
    edited,
    recipe,
    source_of,
    without_flags,
)

WIPE = "_restart(self.agent, next_state, ~valid)"
MEAN = "torch.where(valid, x, 0).flatten(-valid.ndim).sum(-1) / valid.sum().clamp(min=1)"
MOVE = "        agent.move_normaliser(rollout.inputs.vector[rollout.valid])\n"
STATE = 'self.arrays.read(["state"], rows[0], env)'

# Fault: the scripts to plant it in, part of the name of a check that must fail, and the edits. A recipe's title
# may come before the edits. IN_SHORT has the edits for the short script, where those differ.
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
    "window starts from zero": ([DQN], "step_by_step", STATE, f"[0 * {STATE}[0]]"),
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
    "termination bootstrapped": ([PPO], "bootstrapped", "next_value * ~rollout.terminated", "next_value"),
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
    "short sequences weigh more": ([WHOLESEQ], "weighs_the_same", "loss * (weight * own_share)", "loss"),
    "unbounded padding": ([WHOLESEQ], "padding_is_bounded", " or 2 * length[sequence] < length[groups[-1][0]]", ""),
    "entropy never falls": ([PPO], "entropy_falls", "loss = policy_loss -", "loss = 0 * policy_loss -"),
    "an entropy bonus that cannot be turned off": ([PPO], "entropy_is", "args.ent_coef *", "(args.ent_coef or 0.5) *"),
    "value clipping starves the critic": ([PPO], "starved", "clip_vloss: bool = False", "clip_vloss: bool = True"),
    "only the last minibatch is logged": (
        [PPO],
        "logged_losses",
        "_averages(log) |",
        "_averages(log[-1:]) |",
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
        "q.argmax(-1,",
        "agent.actor(features, batch.inputs.mask | True).argmax(-1,",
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
        "saved_weights",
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
        "encoder.undo_move(old)",
        "pass",
    ),
    "correlated noise scored as independent": (
        [PPO],
        "as_they_were",
        "exact_noise: bool = True",
        "exact_noise: bool = False",
    ),
    "Gumbel noise upside down": ([PPO], "drawn_as_often", "(features) + noise).argmax", "(features) - noise).argmax"),
    "a floor under every deviation": ([PPO, DQN], "observations_unit", "+ 1e-18))", "+ 0.1))"),
    "clipped rewards": ([PPO], "their_order", "centred = rollout.reward ", "centred = rollout.reward.clamp(-10, 10) "),
    "a learning rate that never falls": (
        [PPO, DQN],
        "rate_follows",
        "args.learning_rate) * left)",
        "args.learning_rate))",
    ),
    "the critic's lambda is the policy's": ([PPO], "further_ahead", " / args.value_horizon)", ")"),
    "each rollout scales its own changes": (
        [PPO],
        "scale_of_the_whole",
        "if args.steady_aux else None",
        "if 0 else None",
    ),
    "whitening that stretches no axis": ([PPO], "whitening", "(axes * stretch).T", "axes.T"),
    "uncentred rewards": ([PPO], "their_level", "sums[0] / (", "0 * sums[0] / ("),
    "noise in the advantages is blown up": ([PPO], "tiny_advantages", "max(floor, 1e-8)", "1e-8"),
    "a wild reading enters the statistics": ([PPO, DQN], "wild_reading", "where(low < high", "where(low > high"),
    "an untrained entry has an effect": ([PPO, DQN], "never_varied", "std > 1e-17", "std > 0"),
    "greed before any reward": ([DQN], "stay_random", "random_until = clock.step +", "_ = clock.step +"),
    "the target network starts from zero": (
        [DQN],
        "episodes_memory",
        "target(batch.inputs, batch.state",
        "target(batch.inputs, 0 * batch.state",
    ),
    "a parameter that is never used": (
        [PPO, DQN],
        "every_parameter",
        "self.state_shape = ",
        "self.spare = nn.Parameter(torch.ones(2))\n        self.state_shape = ",
    ),
    "a learned initial state that is detached": (
        [PPO],
        "every_parameter",
        FIRST_STATE,
        "* self.first",
        "* self.first.detach()",
    ),
    "epsilon never falls": ([DQN], "epsilon_follows", "[args.start_e, args.end_e]", "[args.start_e, args.start_e]"),
    "targets run on through random actions": ([DQN], "random_action", "batch.explored & args", "~batch.present & args"),
    "importance weights dropped": ([DQN], "huber", "batch.weight * nn", "nn"),
    "windows moved inside their episode": (
        [DQN],
        "equally_often",
        "        start, stop = start.clip(",
        "        start = start.clip(first, np.maximum(last - length, first))\n        start, stop = start.clip(",
    ),
    "a GRU that ignores its state": ([PPO], "step_by_step", GRU, "x, state.transpose(0, 1).contiguous())[0]", "x)[0]"),
    "attention that stores its steps in reverse": (
        [PPO],
        "step_by_step",
        ATTENTION,
        "[state[:, 1:], x[:, None]]",
        "[x[:, None], state[:, :-1]]",
    ),
    "two LSTMs with their states swapped": (
        [PPO],
        "step_by_step",
        SEPARATE,
        "dim=1))], dim=-1)",
        "dim=1)[::-1])], dim=-1)",
    ),
    "a privileged critic with the wrong last step": (
        [PPO],
        "advantages_match",
        PRIVILEGED,
        "last_features, runner.inputs)",
        "last_features, steps[-1][0])",
    ),
}

SHORT_WIPE = "next_state * self.valid[:, None, None]"
SHORT_MEAN = "torch.where(valid, x, 0).sum() / valid.sum()"
SHUFFLE = "torch.randperm(len(sequences))"

# None stands for a fault in something that the short script leaves out.
IN_SHORT = {
    "padding in a mean": [SHORT_MEAN, "x.sum() / valid.sum()"],
    "padding in a mean's count": ["/ valid.sum()", "/ valid.numel()"],
    "idle steps in the advantage's mean": ["masked_mean(advantage, valid)", "advantage.mean()"],
    "stored state scrambled": ["return self.rnn(x, (state", "return self.rnn(x, (state.flip(1)"],
    "window starts from zero": ["x[rows[0] if", "x[0 * rows[0] if"],
    "memory leaks across episodes": [SHORT_WIPE, "next_state"],
    "previous action leaks across episodes": ["*paid]) * valid[:, None]", "*paid])"],
    "memory is never carried": [SHORT_WIPE, "0 * next_state"],
    "time limit taken as an ending": ["torch.tensor(terminated,", "torch.tensor(terminated | truncated,"],
    "reset step stored as a transition": ["reward, terminated, valid))", "reward, terminated, valid | True))"],
    "steps trained twice": [SHUFFLE, "torch.randint(len(sequences), (len(sequences),))"],
    "the same order each epoch": [SHUFFLE, "torch.arange(len(sequences))"],
    "the remainder is dropped": [SHUFFLE, f"{SHUFFLE}[len(sequences) % args.num_minibatches :]"],
    "short sequences weigh more": ["(weight * loss)", "loss"],
    "value clipping starves the critic": [
        "0.5 * (agent.critic(features)",
        "0.5 * (agent.critic(features).clamp(-0.2, 0.2)",
    ],
    "only the last minibatch is logged": ["metrics.get(tag, 0) +", "", " * share / args.update_epochs", ""],
    "update uses another step's mask": ["batch.inputs.mask)", "batch.inputs.mask.roll(1, 0))"],
    "a finite fill": ["-torch.inf", "self.actor(features) - 1e8"],
    "evaluation ignores the mask": ["inputs.mask).mode", "inputs.mask | True).mode"],
    "a final state's empty mask is refused": ["np.flatnonzero(self.valid.cpu())", "range(len(obs))"],
    "a live step's empty mask is accepted": ["np.any(mask) and ", ""],
    "a mask of the wrong shape is accepted": ["if np.shape(mask) !=", "if np.shape(mask := mask[:4]) !="],
    "simplex error": ["logits=self.actor(features)", "logits=self.actor(features).softmax(-1).log() * 1.0"],
    "DQN target ignores the mask": None,
    "illegal actions in the dueling mean": None,
    "exploration ignores the mask": None,
    "loss logged as 0": ["yield losses |", 'yield {"losses/td_loss": 0.0} | losses |'],
    "overwritten steps are sampled": ["first[episode, env].clip(min=oldest)", "first[episode, env]"],
    "periods that multiply": [
        "runner.global_step // args.train_frequency - step // args.train_frequency",
        "step % args.train_frequency == 0",
    ],
    "warm-up larger than the buffer": ["warm_up > args.buffer_size", "False"],
    "normaliser not saved": ["nn.Buffer(torch.zeros(shape))", "nn.Buffer(torch.zeros(shape), persistent=False)"],
    "neighbouring seeds share envs": ["int(torch.randint(2**30, ()))", "args.seed"],
    "actions outside the space": ["chosen.clip(-1, 1)", "chosen", "scaled.clip(space.low, space.high)", "scaled"],
    "no previous action looks like action 0": ["[valid, taken,", "[0 * valid, taken,"],
    "the critic's gradient stops at its head": [
        "0.5 * (agent.critic(features)",
        "0.5 * (agent.critic(features.detach())",
    ],
    "a wrong action scale": ["(taken.reshape(", "(0.5 * taken.reshape("],
    "the normaliser's move changes the policy": None,
    "correlated noise scored as independent": None,
    "Gumbel noise upside down": [
        "agent.policy(features).sample()",
        "(agent.actor(features) + torch.empty(len(features), 4).exponential_().log()).argmax(-1)",
    ],
    "a floor under every deviation": ["min=1e-18", "min=0.1"],
    "a learning rate that never falls": ["args.learning_rate * (1 - ", "args.learning_rate * (1 - 0 * "],
    "each rollout scales its own changes": [
        "args, agent.change_normaliser)",
        "args, Normaliser(*agent.change_normaliser.mean.shape))",
    ],
    "whitening that stretches no axis": None,
    "noise in the advantages is blown up": ["+ 0.03)", "+ 1e-8)"],
    "greed before any reward": ["random_until = runner.global_step +", "_ = runner.global_step +"],
    "epsilon never falls": ["[1, args.end_e]", "[1, 1]"],
    "targets run on through random actions": ["torch.where(batch.explored,", "torch.where(~batch.present,"],
    "a privileged critic with the wrong last step": [
        PRIVILEGED,
        "last_features, runner.inputs)",
        "last_features, steps[-1][0])",
    ],
}
# These lie in what a deleted flag would switch on, or are seen only through that flag.
NEED_A_FLAG = ["the normaliser's move changes the policy", "correlated noise scored as independent"]
NEED_A_FLAG += ["whitening that stretches no axis", "the critic's lambda is the policy's"]
NEED_A_FLAG += ["each rollout scales its own changes"]


def plantings():
    """(fault, script, whether its optional flags are deleted) for every fork that must be caught."""
    for fault, (names, *_) in FAULTS.items():
        for name in names:
            yield fault, name, False
            if fault not in NEED_A_FLAG:
                yield fault, name, True
            if IN_SHORT.get(fault, ()) is not None and (fault, name) != ("evaluation ignores the mask", DQN):
                yield fault, f"short/{name}", False


def planted(fault, name, is_bare=False):
    edits = list(IN_SHORT[fault] if name.startswith("short/") and fault in IN_SHORT else FAULTS[fault][2:])
    if edits[0] in RECIPES:
        edits[:1] = recipe(name, edits[0])
    source = edited(source_of(name), edits)
    return without_flags(source) if is_bare else source
