"""Copies the harness of ppo_lstm.py over that of the other three scripts: `make harness`."""

from pathlib import Path

from recurrent_rl import SCRIPTS

SOURCE, *COPIES = [f"{name}.py" for name in SCRIPTS]
BANNER = b"# ======== The harness: nothing below here is the algorithm."


def split(path: Path) -> tuple[bytes, bytes]:
    """A script's own part, and its harness."""
    parts = path.read_bytes().split(BANNER)
    if len(parts) != 2:
        raise SystemExit(f"error: {path} must have the line {BANNER.decode()!r} exactly once")
    return parts[0], BANNER + parts[1]


def carry(root: Path) -> None:
    _, harness = split(root / SOURCE)
    for name, (own, old) in {name: split(root / name) for name in COPIES}.items():
        (root / name).write_bytes(own + harness)
        print(f"{name}: {'unchanged' if old == harness else 'updated'}")


if __name__ == "__main__":
    carry(Path(__file__).parent.parent)
