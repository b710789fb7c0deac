"""Selecting the release method from out-of-fold scores. A remedy must win by more than noise."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pandas as pd
from scipy.stats import norm

from fairderm.inference.decision import Decision
from fairderm.metrics.auc import compute_weighted_aucs
from fairderm.metrics.proportions import SIGNIFICANCE_LEVEL

RESAMPLE_COUNT = 400
MIN_GROUP_POSITIVES = 10
MAX_AUC_LOSS = 0.005
"""The AUC that a remedy for a gap between groups may cost."""
SENSITIVITY_TOLERANCE = 0.05
"""How far below the target a remedy may lower a group's sensitivity."""


@dataclass(frozen=True)
class Candidate:
    """`erm`, or `adjusted` for the confounders or the sensitive attributes."""

    adjusts_for: Literal["confounders", "sensitive attributes"] | None = None
    strength: float = 0

    @property
    def method(self) -> str:
        return "adjusted" if self.adjusts_for else "erm"

    @property
    def name(self) -> str:
        if not self.adjusts_for:
            return self.method
        return f"adjusted for the {self.adjusts_for}, strength {self.strength:g}"


BASELINE = Candidate()


@dataclass(frozen=True)
class CandidateComparison:
    selected: Candidate
    reason: str
    rows: list[dict[str, Any]]
    """Each candidate's `name`, `auc`, whether it is `selected`, and a `note`."""


@dataclass(frozen=True)
class _Estimates:
    """Each array holds the estimate, followed by its value in each bootstrap resample."""

    auc: np.ndarray
    weighted_auc: np.ndarray
    sensitivities: dict[str, np.ndarray]


def compare_candidates(
    scores: dict[Candidate, np.ndarray],
    *,
    labels: np.ndarray,
    clusters: np.ndarray,
    weights: np.ndarray,
    groups: pd.DataFrame,
    sensitivity: float,
) -> CandidateComparison:
    """Compare each remedy with `BASELINE` by a paired bootstrap over clusters.

    A remedy for confounders must raise the weighted AUC. A remedy for sensitive attributes must
    raise the worst group's sensitivity, at almost no cost in AUC. The significance level is
    divided among the remedies.

    Args:
        scores: Each candidate's out-of-fold probability of the positive class, for N images.
        labels: N class indices.
        clusters: N cluster numbers.
        weights: N weights, high where the confounders point to the wrong class.
        groups: N x sensitive attributes.
        sensitivity: The target sensitivity, at which each candidate's threshold is set.
    """
    is_positive, counts = labels == 1, _resample_clusters(clusters)
    members = {
        f"{attribute} {group}": rows
        for attribute, column in groups.items()
        for group in sorted(column.dropna().unique())
        if (rows := column.isin([group]).to_numpy() & is_positive).sum() >= MIN_GROUP_POSITIVES
    }

    def estimate_metrics(values: np.ndarray) -> _Estimates:
        threshold = Decision().fit_threshold(sensitivity, values[is_positive]).threshold
        return _Estimates(
            compute_weighted_aucs(is_positive, values, counts),
            compute_weighted_aucs(is_positive, values, counts * weights),
            {
                name: counts[:, rows] @ (values[rows] >= threshold) / counts[:, rows].sum(1).clip(1)
                for name, rows in members.items()
            },
        )

    estimates = {candidate: estimate_metrics(values) for candidate, values in scores.items()}
    critical_value = norm.isf(SIGNIFICANCE_LEVEL / max(1, len(scores) - 1))
    gains, notes = {}, {BASELINE: "The baseline."}
    for candidate in scores.keys() - {BASELINE}:
        gains[candidate], notes[candidate] = _assess_remedy(
            candidate, estimates[candidate], estimates[BASELINE], critical_value, sensitivity
        )
    # A shortcut undermines every group's figures, so a remedy for confounders comes first.
    selected = max(
        (candidate for candidate in scores if gains.get(candidate, 0) > 0),
        key=lambda candidate: (candidate.adjusts_for == "confounders", gains[candidate]),
        default=BASELINE,
    )
    if selected != BASELINE:
        reason = f"In cross-validation, {selected.name} beat plain training. {notes[selected]}"
    elif gains:
        reason = "In cross-validation, no remedy beat plain training (erm) by more than noise."
    else:
        reason = "The data has no confounder or sensitive attribute, so training is plain (erm)."
    rows = [
        {"name": c.name, "auc": estimates[c].auc[0], "selected": c == selected, "note": notes[c]}
        for c in scores
    ]
    return CandidateComparison(selected, reason, rows)


def _resample_clusters(clusters: np.ndarray) -> np.ndarray:
    """Return (1 + `RESAMPLE_COUNT`) x N row counts: all ones, then each bootstrap resample's."""
    ids, inverse = np.unique(clusters, return_inverse=True)
    uniform = np.full(len(ids), 1 / len(ids))
    counts = np.random.default_rng(0).multinomial(len(ids), uniform, RESAMPLE_COUNT)
    return np.vstack([np.ones(len(ids)), counts]).astype(np.float32)[:, inverse]


def _assess_remedy(
    candidate: Candidate,
    remedy: _Estimates,
    baseline: _Estimates,
    critical_value: float,
    target_sensitivity: float,
) -> tuple[float, str]:
    """Return the gain of `remedy` over `baseline`, or 0 if it is rejected, and an explanation."""

    def is_significant(change: np.ndarray) -> bool:
        return bool(change[0] > critical_value * np.nanstd(change[1:]))

    if candidate.adjusts_for == "confounders":
        measure = "The AUC weighted against the confounders"
        before, after = baseline.weighted_auc, remedy.weighted_auc
    elif baseline.sensitivities:
        measure = "The worst group's sensitivity"
        before, after = (np.min(list(e.sensitivities.values()), 0) for e in (baseline, remedy))
    else:
        return 0, f"No group has {MIN_GROUP_POSITIVES} positive images to judge it by."
    note = f"{measure} goes from {before[0]:.3f} to {after[0]:.3f}"
    if not is_significant(after - before):
        return 0, f"{note}: no clear gain."

    auc_loss = baseline.auc[0] - remedy.auc[0]
    is_accepted = candidate.adjusts_for == "confounders" or auc_loss <= MAX_AUC_LOSS
    if auc_loss > MAX_AUC_LOSS:
        note += f", and the AUC falls by {auc_loss:.3f}"
    note += "."
    for name, values in remedy.sensitivities.items():
        if is_significant(baseline.sensitivities[name] - values):
            note += (
                f" Sensitivity for {name} falls from {baseline.sensitivities[name][0]:.3f} to "
                f"{values[0]:.3f}."
            )
            is_accepted &= values[0] >= target_sensitivity - SENSITIVITY_TOLERANCE
    return (float(after[0] - before[0]), note) if is_accepted else (0, f"{note} Rejected.")
