"""The result of an audit, and its verdict in words."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fairderm.metrics.audit_text import format_audit, format_audit_set
from fairderm.metrics.gaps import GAP, NO_GAP
from fairderm.metrics.significance import ScoreTable


@dataclass(frozen=True)
class Audit:
    """The audit of one sensitive attribute. An undefined value is NaN.

    Attributes:
        estimates: For Eopp0, Eopp1, Eodd and `f1`: `value`, `low` and `high`. The first three also
            have `null_mean`, `null_high` and `p_value`.
        scores: The point estimate of every fairness score.
        by_group: For each group: `images`, macro `precision`, `recall` and `f1`, `error_rate` and
            the abstentions. With two classes, also `summarize_performance`.
        recall_by_class: The true positive rate, by class and then by group.
        p_overall: The p-value of the joint permutation test of Eopp0, Eopp1 and Eodd.
        outcome: `gap`, `no_gap` or `inconclusive`.
        margin: The size of the gaps that `no_gap` rules out.
        images_needed: For `inconclusive`, the approximate number of images that would conclude.
        gaps: `GroupComparison.gaps`.
        ranking: The groups that have an `error_rate`, the highest first.
        positive: The positive class, or None if there are not two classes.
        threshold: The minimum score that predicts `positive`, if one was applied.
        overall: With two classes, `estimate_performance` of all labelled images.
        by_diagnosis: `summarize_diagnoses`, if the diagnoses are known.
    """

    estimates: ScoreTable
    scores: dict[str, float]
    by_group: ScoreTable
    recall_by_class: ScoreTable
    p_overall: float
    outcome: str
    margin: float
    images_needed: int | None
    gaps: dict[str, dict[str, Any]]
    ranking: list[str]
    positive: str | None = None
    threshold: float | None = None
    overall: ScoreTable = field(default_factory=dict)
    by_diagnosis: dict[str, dict[str, Any]] = field(default_factory=dict)

    @property
    def verdict(self) -> str:
        """`outcome` in words."""
        if self.outcome == GAP:
            sentences = [
                describe_gap(name, gap) for name, gap in self.gaps.items() if gap["is_significant"]
            ]
            summary = "The model treats the groups differently, by more than chance."
            return " ".join([summary, *(sentences[:3] or [self._describe_ranking()])])
        if self.scores["one_class"]:
            return (
                "The model predicts one class for everyone, so its zero gaps say nothing "
                "about fairness."
            )
        rates = "sensitivity or specificity" if self.positive else "any class's recall"
        margin = f"{100 * self.margin:g} percentage points"
        if self.outcome == NO_GAP:
            return f"No gap in {rates} is larger than {margin}."
        if self.images_needed is None:
            return "No gap can be measured: that needs two groups with a class in common."
        image_count = sum(group["images"] for group in self.by_group.values())
        return (
            f"Too few images to tell: no gap is larger than chance, but one of {margin} in {rates} "
            f"cannot be ruled out. That needs about {self.images_needed:,} images like these "
            f"{image_count:,}."
        )

    def to_dict(self) -> dict[str, Any]:
        """Return the content that `fairderm audit --json` prints."""
        return {
            **self.estimates,
            **{name: value for name, value in self.scores.items() if name not in self.estimates},
            "by_group": self.by_group,
            "recall_by_class": self.recall_by_class,
            "p_overall": self.p_overall,
            "positive": self.positive,
            "threshold": self.threshold,
            "overall": self.overall,
            "by_diagnosis": self.by_diagnosis,
            "gaps": self.gaps,
            "ranking": self.ranking,
            "worst_group": next(iter(self.ranking), None),
            "outcome": self.outcome,
            "margin": self.margin,
            "images_needed": self.images_needed,
            "verdict": self.verdict,
        }

    def __str__(self) -> str:
        return format_audit(self.to_dict())

    def _describe_ranking(self) -> str:
        worst_group = next(iter(self.ranking), None)
        error_rate = self.by_group[worst_group]["error_rate"] if worst_group else np.nan
        return f"The mean error rate over classes is highest in “{worst_group}”: {error_rate:.1%}."


@dataclass(frozen=True)
class AuditSet:
    """The audits of several sensitive attributes, and last of their intersection, by name."""

    audits: dict[str, Audit]

    def to_dict(self) -> dict[str, Any]:
        """Return the content that `fairderm audit --json` prints for several `--group`."""
        return {"audits": {name: audit.to_dict() for name, audit in self.audits.items()}}

    def __str__(self) -> str:
        return format_audit_set(self.to_dict()["audits"])


def describe_gap(name: str, gap: dict[str, Any]) -> str:
    """Describe the gap in the rate `name`, starting from the group that is worse off."""
    lower, higher = (
        f"“{gap[f'{side}_group']}” ({gap[f'{side}_rate']:.1%})" for side in ("lower", "higher")
    )
    if name == "abstention_rate":
        return f"It abstains more often in {higher} than in {lower}."
    return f"{name[0].upper()}{name[1:]} is lower in {lower} than in {higher}."
