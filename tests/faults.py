"""Faults to plant in the scripts, each of which the audit must catch."""

from forks import (
    ATTENTION,
    DQN,
    FIRST_STATE,
    GRU,
    INTRINSIC,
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

WIPE = "next_state if valid.all() else next_state * next_state.new_tensor(valid)[:, None, None]"
MEAN = "torch.where(valid, x, 0).sum() / valid.sum().clamp(min=1)"
MOVE = "        agent.encoder.update(rollout.inputs, rollout.valid)\n"
SHUFFLE = "RANDOM.permutation(len(sequences))"
UNUSABLE = "np.flatnonzero(is_unusable & valid)"
BONUS = "+ args.rnd_coef * agent.novelty(reached)"
ANY_MASK = "inputs._replace(mask=inputs.mask | True)"

# Fault: the scripts to plant it in, part of the name of a check that must fail, and the edits. A recipe's title
# may come before the edits. The smoke run must catch the first group too.
SMOKE_FAULTS = {
    "the policy's sign": ([PPO], "becomes_likelier", "policy_loss = -torch.min", "policy_loss = torch.min"),
    "the advantage's sign": (
        [WHOLESEQ],
        "becomes_likelier",
        "advantage=advantage.float()",
        "advantage=-advantage.float()",
    ),
    "the reward's sign": ([PPO, DQN], "reward_reaches", "return reward, terminated", "return -reward, terminated"),
    "the target's sign": ([DQN], "targets_match", "batch.reward + discount", "-batch.reward + discount"),
    "a target from the worst action": ([DQN], "targets_match", "q.argmax(-1,", "q.argmin(-1,"),
    "acting takes the worst action": ([DQN], "largest_q", "scores, -math.inf).argmax", "scores, math.inf).argmin"),
    "evaluation takes the worst action": ([DQN], "largest_q", "inputs).argmax(-1)", "inputs).argmin(-1)"),
    "no optimiser step": ([PPO, DQN], "lowers_the_loss", "    optimizer.step()\n", ""),
    "an optimiser that climbs": ([MASKED], "lowers_the_loss", "eps=1e-5,", "eps=1e-5, maximize=True,"),
    "a core that ignores its state": (
        [PPO, DQN],
        "agent_remembers",
        *("self.memory.step(x, state)", "self.memory.step(x, 0 * state)"),
        "self.memory(x, state)",
        "self.memory(x.flatten(0, 1)[None], 0 * state.repeat(len(x), 1, 1)).view_as(x)",
    ),
}
FAULTS = SMOKE_FAULTS | {
    "padding in a mean": ([PPO, DQN], "padding_changes", MEAN, "x.mean()"),
    "padding in a mean's count": ([WHOLESEQ], "padding_changes", "/ valid.sum().clamp(min=1)", "/ valid.numel()"),
    "idle steps in the advantage's mean": (
        [PPO],
        "standardised_over",
        "standardise(advantage, rollout.valid)",
        "standardise(advantage, torch.ones_like(rollout.valid))",
    ),
    "stored state scrambled": (
        [PPO, DQN],
        "step_by_step",
        "state = state.transpose(0, 1)",
        "state = state.reshape(state.shape[1], state.shape[0], -1)",
    ),
    "sequence starts from zero": ([PPO, WHOLESEQ], "replayed", "batch.state[0]", "0 * batch.state[0]"),
    "window starts from zero": ([DQN], "step_by_step", "agent(batch.inputs, batch.", "agent(batch.inputs, 0 * batch."),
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
        "return reward, terminated",
        "return reward, ~self.valid",
    ),
    "termination bootstrapped": ([PPO], "bootstrapped", "next_value * ~rollout.terminated", "next_value"),
    "GAE runs past a truncation": ([PPO], "advantages_match", "gae_lambda * rollout.valid", "gae_lambda + 0 * delta"),
    "reset step stored as a transition": ([PPO], "no_transition", "valid=runner.valid)", "valid=runner.valid | True)"),
    "reset step trained from the replay": ([DQN], "no_transition", "(offset < length)", "(offset <= length)"),
    "steps trained twice": ([PPO], "once_an_epoch", SHUFFLE, "RANDOM.integers(len(sequences), size=len(sequences))"),
    "the same order each epoch": ([PPO], "once_an_epoch", SHUFFLE, "np.arange(len(sequences))"),
    "the remainder is dropped": (
        [PPO],
        "once_an_epoch",
        SHUFFLE,
        f"{SHUFFLE}[len(sequences) % args.num_minibatches :]",
    ),
    "short sequences weigh more": ([WHOLESEQ], "weighs_the_same", "(weight * loss)", "loss"),
    "unbounded padding": ([WHOLESEQ], "padding_is_bounded", " or 2 * length[sequence] < length[groups[-1][0]]", ""),
    "entropy never falls": ([PPO], "entropy_falls", "loss = policy_loss -", "loss = 0 * policy_loss -"),
    "an entropy bonus that cannot be turned off": ([PPO], "entropy_is", "args.ent_coef *", "(args.ent_coef or 0.5) *"),
    "value clipping starves the critic": ([PPO], "starved", "clip_vloss: bool = False", "clip_vloss: bool = True"),
    "only the last minibatch is logged": ([PPO], "logged_losses", "averages(log) |", "averages(log[-1:]) |"),
    "update uses another step's mask": (
        [MASKED],
        "own_mask",
        "score(features, batch.inputs,",
        "score(features, batch.inputs._replace(mask=batch.inputs.mask | batch.inputs.mask.roll(1, 0)),",
    ),
    "a finite fill": ([MASKED], "own_mask", "logits, -math.inf)", "logits, logits - 1e8)"),
    "evaluation ignores the mask": (
        [MASKED, DQN],
        "no_illegal",
        "act(features, inputs, explore)",
        f"act(features, {ANY_MASK}, explore)",
    ),
    "a final state's empty mask is refused": ([MASKED], "no_illegal", UNUSABLE, "np.flatnonzero(is_unusable)"),
    "a live step's empty mask is accepted": ([MASKED], "bad_mask", UNUSABLE, "[]"),
    "a mask of the wrong shape is accepted": (
        [MASKED],
        "bad_mask",
        "row if len(row) == flat.shape[1] else 0",
        "np.resize(row, flat.shape[1])",
    ),
    "simplex error": ([PPO], "peaked", ".log_softmax(-1)", ".softmax(-1).log()"),
    "DQN target ignores the mask": (
        [DQN],
        "illegal_actions",
        "q.argmax(-1,",
        "agent.actor.advantage(features).view_as(q).argmax(-1,",
    ),
    "illegal actions in the dueling mean": ([DQN], "illegal_actions", "torch.where(legal, advantage, 0)", "advantage"),
    "exploration ignores the mask": ([DQN], "no_illegal", "self.allowed & inputs.mask, scores", "self.allowed, scores"),
    "loss logged as 0": ([DQN], "logged_loss", "averages(log) |", '{"losses/td_loss": 0.0} | averages(log) |'),
    "target from the wrong state": ([DQN], "targets_match", "value, target).roll(-1, 0)", "value, target)"),
    "a window crosses its episode's end": ([DQN], "their_episode", "valid[ahead % self.rows, env] & ", ""),
    "first steps are never trained": ([DQN], "their_episode", "1 / longest, 1)", "1 / longest, 0)"),
    "first steps are seldom trained": ([DQN], "equally_often", "1 / longest, 1)", "1, 1)"),
    "short episodes make small batches": ([DQN], "as_many_steps", "longest / max(typical, 1)", "1"),
    "overwritten steps are sampled": ([DQN], "longer_than", "integers(self.oldest,", "integers(0,"),
    "the previous action comes from the step's own row": ([DQN], "gives_back_what", "[before, env]", "[rows, env]"),
    "the previous action comes from the last episode": ([DQN], "gives_back_what", " * valid[..., None]", ""),
    "the oldest step has lost its previous action": ([DQN], "gives_back_what", "num_envs + 1  #", "num_envs  #"),
    "periods that multiply": (
        [DQN],
        "periods",
        "times_due(args.target_network_frequency * processes, before, step)",
        "step % args.target_network_frequency == step % args.train_frequency == 0",
    ),
    "warm-up larger than the buffer": ([DQN], "warm_up", "warm_up <= args.buffer_size * processes", "True"),
    "normaliser not saved": (
        [PPO, DQN],
        "saved_weights",
        "self.mean = nn.Buffer(torch.zeros(size))",
        "self.mean = nn.Buffer(torch.zeros(size), persistent=False)",
    ),
    "neighbouring seeds share envs": (
        [PPO],
        "seed_fixes",
        "int(np.random.SeedSequence(keys).generate_state(1)[0] >> 2)",
        "sum(keys)",
    ),
    "actions outside the space": ([PPO], "inside_their_space", "self.low), self.high)", "self.low), np.inf)"),
    "no previous action looks like action 0": ([PPO], "no_previous_action", "[np.ones((len(", "[np.zeros((len("),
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
    "noise wider than it is scored": ([PPO], "as_they_were", "mean + self.std()", "mean + 1.2 * self.std()"),
    "entropy weighed by a signed advantage": ([PPO], "entropy_is", "batch.advantage.abs()", "batch.advantage"),
    "a critic with the policy's lambda": ([PPO], "lambda_returns", " / args.value_horizon", ""),
    "a surprise is fitted whole": (
        [PPO],
        "at_most_a_unit",
        "sqrt().clamp(min=1)\n    if",
        "sqrt().clamp(1, 1)\n    if",
    ),
    "the policy never cools": ([PPO], "cools_late", " / self.temperature", ""),
    "inertia for the wrong choice": ([PPO], "inertia_favours", "[..., self.columns]", "[..., self.columns - 1]"),
    "inertia from the first step": ([PPO], "inertia_favours", "min(step / 50_000, 1)", "1"),
    "novelty after the goal is found": ([PPO], "lost_agent", ".sum()) == 0)", ".sum()) >= 0)"),
    "novelty while all is well": ([PPO], "lost_agent", "1e-9 * cost)", "1e-9 * cost.abs())"),
    "Gumbel noise upside down": ([PPO], "drawn_as_often", "logits + logits.new_tensor", "logits - logits.new_tensor"),
    "a floor under every deviation": ([PPO, DQN], "observations_unit", "min=1e-18", "min=0.1"),
    "observations are not compressed": ([PPO, DQN], "are_compressed", "reals).asinh()", "reals)"),
    "a dark image stays dark": ([PPO], "dark_image", "torch.where(brightest > 0, brightest, 255)", "255"),
    "the target network's image stays dark": (
        [DQN],
        "dark_image",
        "        agent.target.encoder.brightest.copy_(agent.encoder.brightest)\n",
        "",
    ),
    "clipped rewards": ([PPO], "order_of_all", "/ self.std).float()", "/ self.std).float().clamp(-10, 10)"),
    "uncentred rewards": ([PPO], "their_level", "reward - self.mean * self.share(terminated)", "reward"),
    "centring that ignores endings": ([PPO], "order_of_all", "self.mean * self.share(terminated)", "self.mean"),
    "a reward scale that never forgets": (
        [PPO, DQN],
        "scale_forgets",
        "self.std.copy_(stds.median())",
        "self.std.copy_(self.std.maximum(std))",
    ),
    "rewards are never scaled": (
        [PPO],
        "scaled_rewards",
        "rollout = rollout._replace(reward=",
        "rollout._replace(reward=",
    ),
    "a learning rate that never falls": ([PPO, DQN], "rate_follows", "float(rate * left)", "float(rate)"),
    "the auxiliary loss covers noise": ([PPO], "smooth_entries", "changes.std < 0.7 *", "changes.std < 70 *"),
    "the auxiliary head looks ahead": ([DQN], "step_that_ends_it", "features[1:]", "features[:-1]"),
    "a reward is guessed after it is seen": ([PPO, DQN], "auxiliary_terms", "(features[:-1])", "(features[1:])"),
    "a reward is put down to the action before": ([PPO], "auxiliary_terms", "previous[1:, :,", "previous[:-1, :,"),
    "an untrained entry has an effect": ([PPO, DQN], "never_varied", "std > 1e-17", "std > 0"),
    "the target network starts from zero": (
        [DQN],
        "episodes_memory",
        "target(batch.inputs, batch.state",
        "target(batch.inputs, 0 * batch.state",
    ),
    "a parameter that is never used": (
        [PPO, DQN],
        "every_parameter",
        "        self.aux = ",
        "        self.memory.spare = nn.Parameter(torch.ones(2))\n        self.aux = ",
    ),
    "a weight that looks at the target": ([DQN], "still_fit", "taken.detach().square()", "target.square()"),
    "epsilon never falls": ([DQN], "epsilon_follows", "[args.start_e, args.end_e]", "[args.start_e, args.start_e]"),
    "targets run on through random actions": ([DQN], "before_a_random", "where(batch.explored,", "where(~batch.valid,"),
    "a learned initial state that is detached": (
        [PPO],
        "every_parameter",
        FIRST_STATE,
        "* self.first",
        "* self.first.detach()",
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
    "a negated bonus": ([PPO], "not_punished", INTRINSIC, BONUS, f"- {BONUS[2:]}"),
    "a bonus paid to the wrong env": ([PPO], "env_that_earned", INTRINSIC, BONUS, f"{BONUS}.roll(1, 1)"),
    "a bonus paid a step early": ([PPO], "env_that_earned", INTRINSIC, BONUS, f"{BONUS}.roll(-1, 0)"),
    "a privileged critic with the wrong last step": (
        [PPO],
        "advantages_match",
        PRIVILEGED,
        "last_features, runner.inputs)",
        'last_features, steps[-1]["inputs"])',
    ),
}
# The checks that see these set a flag that a fork may delete.
NEED_A_FLAG = ["the reward's sign", "a negated bonus", "a bonus paid to the wrong env", "a bonus paid a step early"]
NEED_A_FLAG += ["the auxiliary loss covers noise", "the auxiliary head looks ahead", "a surprise is fitted whole"]
NEED_A_FLAG += ["a reward is guessed after it is seen", "a reward is put down to the action before"]
NEED_A_FLAG += ["inertia for the wrong choice", "inertia from the first step"]
NEED_A_FLAG += ["novelty after the goal is found", "novelty while all is well"]


def plantings():
    """(fault, script, whether its optional flags are deleted) for every fork that must be caught."""
    for fault, (names, *_) in FAULTS.items():
        for name in names:
            yield fault, name, False
        if fault not in NEED_A_FLAG:
            yield fault, names[0], True


def planted(fault, name, is_bare=False):
    edits = list(FAULTS[fault][2:])
    if edits[0] in RECIPES:
        edits[:1] = recipe(name, edits[0])
    source = edited(source_of(name), edits)
    return without_flags(source) if is_bare else source
