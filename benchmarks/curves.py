"""Learning curves, as rows of [env steps, seconds, value]."""

from pathlib import Path

import numpy as np
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator


def read_curve(folder: Path, tag: str = "charts/episodic_return") -> np.ndarray:
    events = EventAccumulator(str(folder), size_guidance={"scalars": 0}).Reload()
    if tag not in events.Tags()["scalars"]:
        raise SystemExit(f"error: {folder} has no values of {tag}")
    # Steps over speed is training time, without evaluations or the pause before a --resume.
    seconds = {event.step: event.step / event.value for event in events.Scalars("charts/SPS")}
    return np.array([[e.step, seconds[e.step], e.value] for e in events.Scalars(tag) if e.step in seconds])


def thin(curve: np.ndarray, points: int = 40) -> list[list[float]]:
    """Means of consecutive rows."""
    means = (chunk.mean(0) for chunk in np.array_split(curve, min(points, len(curve))))
    return [[round(step), round(seconds, 1), float(f"{value:.4g}")] for step, seconds, value in means]
