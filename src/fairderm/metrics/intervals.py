"""The percentile interval and the batching that every bootstrap uses."""

import numpy as np

MAX_BATCH_ELEMENTS = 2**21


def compute_percentile_interval(values: np.ndarray) -> tuple[float, float]:
    """Return the 2.5th and 97.5th percentiles of `values`, ignoring NaN. NaN if all are NaN."""
    defined_values = values[~np.isnan(values)]
    if not len(defined_values):
        return np.nan, np.nan
    low, high = np.quantile(defined_values, [0.025, 0.975])
    return float(low), float(high)


def compute_batch_sizes(resample_count: int, elements_per_resample: int) -> list[int]:
    """Divide `resample_count` into batches of at most `MAX_BATCH_ELEMENTS` array elements."""
    size = max(1, MAX_BATCH_ELEMENTS // max(elements_per_resample, 1))
    return [min(size, resample_count - start) for start in range(0, resample_count, size)]
