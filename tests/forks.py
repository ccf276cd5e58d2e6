"""Forks of the scripts: the recipes in docs/forking.md and other sound ones, which the audit must pass."""

import ast
import gc
import multiprocessing
import os
import re
import sys
import tempfile
from pathlib import Path

from recurrent_rl import SCRIPTS, smoke
from recurrent_rl.audit.__main__ import main
from recurrent_rl.audit.scripts import ROOT

PPO, MASKED, WHOLESEQ, DQN = SCRIPTS
SECTIONS = dict(part.split("\n", 1) for part in (ROOT / "docs" / "forking.md").read_text().split("\n## ")[1:])
RECIPES = [title.removeprefix("Recipe: ") for title in SECTIONS if title.startswith("Recipe: ")]
GRU, MIN_GRU, ATTENTION, FIRST_STATE, SEPARATE, INTRINSIC, JOINED, PRIVILEGED = RECIPES


def source_of(script):
    return (ROOT / f"{script}.py").read_text()


def edited(source, edits):
    """`edits` alternates old and new text. Old text that is not in the source exactly once is an error."""
    for old, new in zip(edits[::2], edits[1::2], strict=True):
        assert source.count(old) == 1, f"this edit no longer applies: {old!r}"
        source = source.replace(old, new)
    return source


def write_fork(script, edits, path):
    path.write_text(edited(source_of(script), edits))
    return path


def audit_of(source, *options, command=main):
    """The audit's exit status and report. It runs in a server's child, which has imported torch already."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["pytest", "torch._dynamo", "torch.utils.tensorboard", "tyro", "gymnasium"])
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "fork.py").write_text(source)
        (process := context.Process(target=_audit_in, args=(folder, command, options))).start()
        process.join()
        return process.exitcode, Path(folder, "report").read_text()


def smoke_of(source, *options):
    return audit_of(source, *options, command=smoke.main)


def _audit_in(folder, command, options):
    gc.freeze()  # or pytest would sweep all of torch as it ends
    multiprocessing.set_start_method(None, force=True)  # as in any other process
    os.chdir(folder)
    report = os.open("report", os.O_WRONLY | os.O_CREAT)
    for stream in (1, 2):
        os.dup2(report, stream)
    sys.argv[1:] = ["fork.py", "--assert=plain", "--basetemp=runs", *options]
    command()


def blocks(title):
    """(language, text) of the code blocks in a section."""
    return re.findall(r"(?s)```(python|diff)\n(.*?)```", SECTIONS[title])


def new_memory(source, text):
    return [source[source.index("class Memory") :].split("\n\n\n")[0], text.rstrip()]


def recipe(script, title):
    """A recipe's edits. A python block replaces Memory, and a diff is applied."""
    source, edits = source_of(script), []

    def in_full(line):
        if line[0] == "+" or not line.endswith("...\n"):
            return line[1:]
        (found,) = [whole for whole in source.splitlines(True) if whole.startswith(line[1:-4])]
        return found

    for language, text in blocks(f"Recipe: {title}"):
        if language == "python":
            edits += new_memory(source, text)
        for hunk in filter(None, re.split(r"(?m)^@@.*\n", text)) if language == "diff" else []:
            edits += ["".join(in_full(line) for line in hunk.splitlines(True) if line[0] != other) for other in "+-"]
    return edits


# Those that choose or tune a departure. Deleting one leaves its default written into the code.
OPTIONAL_FLAGS = [
    *("lstm_layers", "gate_horizon", "slow_share", "prev_reward", "anneal_lr", "aux_coef", "prev_action", "norm_obs"),
    *("encoder_blocks", "layer_norm", "norm_memory", "norm_adv", "norm_reward", "clip_vloss", "target_kl"),
    *("noise_correlation", "replay_tolerance", "reward_scale", "start_e", "explore_len", "huber_delta"),
]


def without_flags(source, flags=OPTIONAL_FLAGS):
    (args,) = [node for node in ast.parse(source).body if getattr(node, "name", "") == "Args"]
    lines = source.splitlines(True)
    for node in args.body:
        if isinstance(node, ast.AnnAssign) and node.target.id in flags:
            source = source.replace(lines[node.lineno - 1], "")
            source = re.sub(rf"\b(\w+\.)*args\.{node.target.id}\b", f"({ast.unparse(node.value)})", source)
    return source


LOG_SPACE = """
class Memory(nn.Module):
    def __init__(self, inputs, args):
        super().__init__()
        self.gate, self.candidate = (linear(inputs, args.lstm_size, gain=1.0) for _ in range(2))
        self.first = nn.Parameter(torch.full((args.lstm_size,), 0.5))
        self.state_shape = (2, args.lstm_size)

    def forward(self, x, state):
        h, started = state.unbind(1)
        gate, candidate = self.gate(x), nn.functional.softplus(self.candidate(x)) + 1e-3
        kept = nn.functional.logsigmoid(gate).double().cumsum(0)
        added = nn.functional.logsigmoid(-gate) + candidate.log() - kept
        first = (h + (1 - started) * self.first).log()[None]
        return (kept + torch.cat([first, added]).logcumsumexp(0)[1:]).exp().to(x.dtype)

    def step(self, x, state):
        h = self(x[None], state)[0]
        return h, torch.stack([h, torch.ones_like(h)], dim=1)
"""

# It reads none of the LSTM's flags.
BARE_GRU = """
class Memory(nn.Module):
    def __init__(self, inputs, args):
        super().__init__()
        self.rnn = nn.GRU(inputs, args.lstm_size)
        self.state_shape = (1, args.lstm_size)

    def forward(self, x, state):
        return self.rnn(x, state.transpose(0, 1).contiguous())[0]

    def step(self, x, state):
        output, state = self.rnn(x[None], state.transpose(0, 1).contiguous())
        return output[0], state.transpose(0, 1)
"""
SMALL_CHANGES = [
    *("return masked_mean(loss,", "return masked_mean(loss + 1e-3 * features.square().mean(-1),"),
    *("x = self.mix(torch.cat(parts, dim=-1))", "x = nn.functional.gelu(self.mix(torch.cat(parts, dim=-1)))"),
    *("torch.optim.Adam(", "torch.optim.AdamW("),
]

# Sound fork: the scripts to make it from, and what gives its source from a script's name and source.
HONEST = {
    **{title: ([PPO], lambda name, source, title=title: edited(source, recipe(name, title))) for title in RECIPES},
    "no optional flags": ([PPO, DQN], lambda name, source: without_flags(source)),
    "a core in log space": ([PPO], lambda name, source: edited(source, new_memory(source, LOG_SPACE))),
    "a bare GRU": ([DQN], lambda name, source: edited(source, new_memory(source, BARE_GRU))),
    "another loss, encoder and optimiser": ([PPO, DQN], lambda name, source: edited(source, SMALL_CHANGES)),
}
HONEST[FIRST_STATE][0].append(DQN)


def honest(name, fork):
    return HONEST[fork][1](name, source_of(name))
