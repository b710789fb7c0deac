"""The section on groups: a forest plot within a table."""

import math
from dataclasses import replace
from typing import Any

from fairderm.report.model.blocks import (
    Account,
    Block,
    Cell,
    Estimate,
    Marker,
    PageSection,
    PageTable,
    Row,
)
from fairderm.report.model.formatting import build_number_cell, build_rate_cell, format_rate

PLOTTED_RATES = ("sensitivity", "specificity")
CAPTION = (
    "Each attribute's groups are listed from the highest error rate to the lowest. ⚠ marks the "
    "group that is most clearly worse off, by more than chance for this number of comparisons."
)


def build_group_section(account: Account) -> PageSection:
    """Return the figures of each group in `account`, and of the groups' intersections."""
    rows: list[list[Block]] = []
    if account["audits"]:
        rows.append([_build_forest_table(account, account["audits"], CAPTION)])
    for name, audit in account["intersections"].items():
        table = _build_forest_table(account, {"": audit}, audit["verdict"])
        rows.append([replace(table, title=f"Intersection of {name}", is_collapsed=True)])
    return PageSection("By group", rows)


def _build_forest_table(account: Account, audits: dict[str, Any], caption: str) -> PageTable:
    overall = account["overall"]
    lower_bounds = [
        group[f"{name}_low"]
        for audit in audits.values()
        for group in audit["by_group"].values()
        for name in PLOTTED_RATES
        if group[name] is not None
    ]
    axis_start = min(math.floor(10 * min(lower_bounds, default=0)) / 10, 0.5)
    rows = []
    for attribute, audit in audits.items():
        for group_name in dict.fromkeys([*audit["ranking"], *audit["by_group"]]):
            group = audit["by_group"][group_name]
            cells = [
                Cell(f"{attribute}: {group_name}" if attribute else group_name),
                Cell(f"{group['positives']:,} / {group['negatives']:,}"),
            ]
            for name in PLOTTED_RATES:
                estimate = _get_estimate(group, name)
                marker = _build_marker(estimate, overall[name]["value"], axis_start)
                is_problem = _is_worse_off(audit, name, "lower_group", group_name)
                cells.append(
                    replace(build_rate_cell(estimate), marker=marker, is_problem=is_problem)
                )
            if "auc" in overall:
                cells.append(build_number_cell(_get_estimate(group, "auc")))
            cells.append(
                Cell(
                    f"{group['abstained']:,} ({format_rate(group['abstention_rate'])})",
                    is_problem=_is_worse_off(audit, "abstention_rate", "higher_group", group_name),
                )
            )
            rows.append(Row(cells))
        if attribute and audit["without_group"]:
            caption += f" Images with no recorded {attribute}: {audit['without_group']:,.0f}."
    headings = ["Group", "Positives / negatives", "Sensitivity", "Specificity"]
    headings += ["AUC", "Abstained"] if "auc" in overall else ["Abstained"]
    return PageTable("", headings, rows, caption, axis=(f"{axis_start:.0%}", "100%"))


def _get_estimate(group: dict[str, Any], name: str) -> Estimate:
    return {"value": group[name], "low": group[f"{name}_low"], "high": group[f"{name}_high"]}


def _is_worse_off(audit: dict[str, Any], rate_name: str, side: str, group_name: str) -> bool:
    gap = audit["gaps"].get(rate_name)
    return bool(gap and gap["is_significant"] and gap[side] == group_name)


def _build_marker(estimate: Estimate, reference: float, axis_start: float) -> Marker | None:
    if estimate["value"] is None:
        return None
    values = (estimate["value"], estimate["low"], estimate["high"], reference)
    return Marker(*((value - axis_start) / (1 - axis_start) for value in values))
