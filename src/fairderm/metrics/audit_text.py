"""The plain-text form of an audit. Each function takes the result of `Audit.to_dict`."""

import math
import textwrap
from collections.abc import Iterator
from typing import Any

import pandas as pd

from fairderm.metrics.fairness import GAPS

LINE_WIDTH = 100
MAX_PRINTED_CLASSES = 10
UNDEFINED = "undefined"
HEADING_BY_MEASURE = {
    "sensitivity": "sensitivity",
    "specificity": "specificity",
    "auc": "AUC",
    "ppv": "PPV",
    "npv": "NPV",
    "abstention_rate": "abstention rate",
    "brier_score": "Brier score",
    "calibration_bias": "calibration bias",
}
MAX_MEASURES_PER_TABLE = 3


def format_audit(audit: dict[str, Any]) -> str:
    """Return the tables and the verdict of one `audit`."""
    return "\n\n".join([*_iterate_overall_blocks(audit), *_iterate_group_blocks(audit)])


def format_audit_set(audits: dict[str, dict[str, Any]]) -> str:
    """Return the overall figures once, and then the groups of each of `audits`."""
    blocks = list(_iterate_overall_blocks(next(iter(audits.values()))))
    for name, audit in audits.items():
        blocks += [f"By {name}\n{'=' * len(f'By {name}')}", *_iterate_group_blocks(audit)]
    return "\n\n".join(blocks)


def _iterate_overall_blocks(audit: dict[str, Any]) -> Iterator[str]:
    if audit["positive"] is None:
        return
    rule = "" if audit["threshold"] is None else f", from a score of {audit['threshold']:g}"
    yield f"Positive class: {audit['positive']}{rule}. Brackets hold 95% intervals."
    yield _format_table(
        {
            HEADING_BY_MEASURE[name]: {
                "all images": _format_estimate(estimate),
                "count": "{count} of {total}".format(**estimate) if "count" in estimate else "",
            }
            for name, estimate in audit["overall"].items()
        }
    )
    if audit["by_diagnosis"]:
        yield _format_table(
            {
                diagnosis: {"images": row["images"]}
                | {
                    name.replace("_", " "): _format_estimate(row[name])
                    for name in ("predicted_positive", "predicted_negative", "abstained")
                }
                for diagnosis, row in audit["by_diagnosis"].items()
            }
        )


def _iterate_group_blocks(audit: dict[str, Any]) -> Iterator[str]:
    by_group = {name: audit["by_group"][name] for name in [*audit["ranking"], *audit["by_group"]]}
    if by_group:
        yield "Groups, from the highest error rate to the lowest"
        yield from _iterate_group_tables(by_group)
    if audit["positive"] is None and 0 < len(audit["recall_by_class"]) <= MAX_PRINTED_CLASSES:
        yield f"Recall by class\n{_format_table(audit['recall_by_class'])}"
    if audit["positive"] is not None and audit["gaps"]:
        yield "Gaps, with intervals that allow for the number of comparisons\n" + _format_table(
            {
                HEADING_BY_MEASURE[name]: {
                    "lower in": gap["lower_group"],
                    "than in": gap["higher_group"],
                    "by": _format_estimate(gap),
                }
                for name, gap in audit["gaps"].items()
            }
        )
    headings = ["gap", "95% from", "to", "by chance", "chance up to", "p"]
    yield _format_table(
        {
            name.capitalize(): dict(zip(headings, audit[name].values(), strict=True))
            for name in GAPS
        },
        decimals=4,
    )
    yield "\n".join(_iterate_notes(audit)).replace(" nan", f" {UNDEFINED}")
    yield textwrap.fill(audit["verdict"], LINE_WIDTH)


def _iterate_group_tables(by_group: dict[str, dict[str, float]]) -> Iterator[str]:
    first_row = next(iter(by_group.values()))
    has_abstentions = any(row["abstained"] for row in by_group.values())
    headings = {"images": "images", "positives": "positives", "negatives": "negatives"}
    headings |= {"abstained": "abstained"} if has_abstentions else {}
    headings |= {"error_rate": "error rate", "precision": "precision", "recall": "recall"}
    headings |= {"f1": "F1"}
    yield _format_table(
        {
            group: {heading: row[key] for key, heading in headings.items() if key in row}
            for group, row in by_group.items()
        }
    )
    measures = [
        name
        for name in HEADING_BY_MEASURE
        if name in first_row and (has_abstentions or name != "abstention_rate")
    ]
    for start in range(0, len(measures), MAX_MEASURES_PER_TABLE):
        yield _format_table(
            {
                group: {
                    HEADING_BY_MEASURE[name]: _format_estimate(
                        {"value": row[name], "low": row[f"{name}_low"], "high": row[f"{name}_high"]}
                    )
                    for name in measures[start : start + MAX_MEASURES_PER_TABLE]
                }
                for group, row in by_group.items()
            }
        )


def _iterate_notes(audit: dict[str, Any]) -> Iterator[str]:
    yield "Mean F1 {value:.3f} (95% from {low:.3f} to {high:.3f}).".format(**audit["f1"])
    yield (
        f"Between groups, precision differs by {audit['precision_diff']:.3f}, "
        f"recall by {audit['recall_diff']:.3f} and F1 by {audit['f1_diff']:.3f}."
    )
    subject = "Components of Eodd, whose signs can cancel"
    if audit["positive"] is not None:
        subject = "For the positive class"
    yield f"{subject}: TPR gap {audit['tpr_gap']:.4f}, FPR gap {audit['fpr_gap']:.4f}."
    if image_count := audit["without_group"]:
        yield f"Images excluded because their group is missing: {image_count:.0f}."
    if class_count := audit["undefined_classes"]:
        yield (
            "Classes excluded from Eopp1 and Eodd because fewer than two groups have them: "
            f"{class_count:.0f}."
        )


def _format_estimate(estimate: dict[str, float]) -> str:
    if math.isnan(estimate["value"]):
        return UNDEFINED
    if math.isnan(estimate["low"]):
        return f"{estimate['value']:z.3f}"
    return f"{estimate['value']:z.3f} [{estimate['low']:z.3f}, {estimate['high']:z.3f}]"


def _format_table(rows: dict[str, dict[str, Any]], decimals: int = 3) -> str:
    return pd.DataFrame(list(rows.values()), list(rows)).to_string(
        float_format=f"{{:.{decimals}f}}".format, na_rep=UNDEFINED, col_space=9
    )
