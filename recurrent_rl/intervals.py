"""Estimates over seeds or episodes, with their 95% intervals."""

from typing import Any, Literal

import numpy as np
from scipy import stats

Statistic = Literal["mean", "iqm"]


def interval(values: Any) -> tuple[Any, Any]:
    """The mean over the first axis, and half the width of its 95% interval by Student's t. One value has none: NaN."""
    values, n = np.asarray(values, float), len(values)
    half = stats.t.ppf(0.975, n - 1) * stats.sem(values) if n > 1 else np.full_like(values[0], np.nan)
    return values.mean(0), half


def _iqm(values: np.ndarray, axis: int = 0) -> np.ndarray:
    return stats.trim_mean(values, 0.25, axis)


def estimate(values: Any, statistic: Statistic = "mean") -> tuple[Any, Any, Any]:
    """The statistic over the first axis, and the two ends of its 95% interval."""
    if statistic == "mean" or len(values) == 1:
        mean, half = interval(values)
        return mean, mean - half, mean + half
    values = np.sort(np.asarray(values, float), axis=0)  # so that the draws do not depend on the seeds' order
    # Percentiles, as in Agarwal et al. 2021, "Deep RL at the Edge of the Statistical Precipice": they stay in range.
    result = stats.bootstrap([values], _iqm, n_resamples=5000, batch=500, method="percentile", random_state=0)
    return _iqm(values), result.confidence_interval.low, result.confidence_interval.high
