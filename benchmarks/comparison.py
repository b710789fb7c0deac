"""Timing of fairderm against a reference implementation, in one process."""

import statistics

from torch.utils.benchmark import timer


def time_call(function):
    """Return the seconds that `function()` takes, with the accelerator synchronized."""
    start = timer()
    function()
    return timer() - start


def compare_durations(run_fairderm, run_reference, repeat_count):
    """Call the two functions alternately, `repeat_count` times after one warm-up call each.

    Returns:
        fairderm's median seconds, the reference's median seconds, and each repeat's speedup.
    """
    _warm_up, *durations = [
        (time_call(run_fairderm), time_call(run_reference)) for _ in range(repeat_count + 1)
    ]
    fairderm_seconds, reference_seconds = map(statistics.median, zip(*durations, strict=True))
    speedups = [reference / fairderm for fairderm, reference in durations]
    return fairderm_seconds, reference_seconds, speedups
