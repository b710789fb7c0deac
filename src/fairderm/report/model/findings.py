"""The verdicts on groups, confounders and excluded diagnoses."""

from typing import Any

from fairderm.metrics.audit_result import describe_gap
from fairderm.metrics.confounding import NO_SHORTCUT, SHORTCUT
from fairderm.metrics.gaps import GAP, INCONCLUSIVE, NO_GAP
from fairderm.report.formatting import format_list, format_number
from fairderm.report.model.blocks import Account, Block, PageFinding, PageSection
from fairderm.report.model.formatting import format_bounds, format_rate
from fairderm.report.model.image_tests import build_shortcut_finding


def build_findings_section(account: Account) -> PageSection:
    """Return each verdict that `account` has data for."""
    findings: list[Block] = [_build_group_finding(account)]
    if account["confounders"]:
        findings.append(_build_confounder_finding(account["confounders"]))
    if finding := build_shortcut_finding(account):
        findings.append(finding)
    if account["excluded"]:
        findings.append(_build_excluded_finding(account))
    return PageSection("Verdicts", [findings])


def _build_group_finding(account: Account) -> PageFinding:
    question = "Is it worse for some groups?"
    if not account["audits"]:
        detail = "The test images have no two groups of sex, age, skin tone or another attribute."
        return PageFinding(question, "Not measured", "unknown", [("", detail)])
    audits = account["audits"]
    if not _list_names(audits, GAP):
        intersections = account["intersections"]
        audits = audits | {name: intersections[name] for name in _list_names(intersections, GAP)}
    details = [
        (name, _describe_audit(audits[name]))
        for outcome in (GAP, INCONCLUSIVE, NO_GAP)
        for name in _list_names(audits, outcome)
    ]
    if names := _list_names(audits, GAP):
        return PageFinding(question, f"Yes, by {format_list(names)}", "problem", details)
    if names := _list_names(audits, INCONCLUSIVE):
        return PageFinding(question, f"Cannot tell for {format_list(names)}", "unknown", details)
    margin = next(iter(audits.values()))["margin"]
    return PageFinding(question, f"No gap above {100 * margin:g} points", "clear", details)


def _describe_audit(audit: dict[str, Any]) -> str:
    if audit["outcome"] == GAP:
        return " ".join(
            describe_gap(name, gap) for name, gap in audit["gaps"].items() if gap["is_significant"]
        )
    if audit["outcome"] == NO_GAP or audit["images_needed"] is None:
        return audit["verdict"]
    if names := [name for name, group in audit["by_group"].items() if not group["positives"]]:
        quoted_names = format_list(f"“{name}”" for name in names)
        return f"Sensitivity is unknown in {quoted_names}: no test image there is positive."
    return (
        f"Too few images to rule out a gap of {100 * audit['margin']:g} percentage points. "
        f"That needs about {audit['images_needed']:,} test images."
    )


def _build_confounder_finding(result: dict[str, Any]) -> PageFinding:
    question, by_confounder = (
        "Does it rely on artifacts or other confounders?",
        result["by_confounder"],
    )
    shortcut_names = _list_names(by_confounder, SHORTCUT)
    details = [
        (
            name,
            f"The AUC is {format_number(by_confounder[name]['agreeing']['value'])} where it points "
            f"to the true class, and {format_number(by_confounder[name]['conflicting']['value'])} "
            "where it misleads.",
        )
        for name in shortcut_names
    ]
    if result["determines_label"]:
        text = (
            "The confounders almost determine the label: alone, they give an AUC of "
            f"{format_number(result['confounder_auc'])}. This test cannot tell how well the model "
            "works without them. Add images in which they disagree with the label."
        )
        details.append(("", text))
    else:
        if names := _list_names(by_confounder, NO_SHORTCUT):
            text = f"None detected. Any effect on the AUC is under {result['margin']:g}."
            details.append((format_list(names), text))
        if names := _list_names(by_confounder, INCONCLUSIVE):
            text = f"Too few images to rule out an effect of {result['margin']:g} on the AUC."
            if image_count := max(by_confounder[name]["images_needed"] or 0 for name in names):
                text += f" That needs about {image_count:,} test images."
            details.append((format_list(names), text))
    if shortcut_names:
        return PageFinding(question, f"Yes, on {format_list(shortcut_names)}", "problem", details)
    if result["outcome"] == NO_SHORTCUT:
        return PageFinding(question, "No", "clear", details)
    return PageFinding(question, "Cannot tell", "unknown", details)


def _build_excluded_finding(account: Account) -> PageFinding:
    excluded, negative = account["excluded"], account["excluded"]["predicted_negative"]
    names = [name for name, row in account["by_diagnosis"].items() if not row["classes"]]
    text = (
        f"Of {excluded['images']:,} test images, {negative['count']:,} are predicted "
        f"{account['classes'][0]} ({format_rate(negative['value'])}; "
        f"{format_bounds(negative)}), "
        f"{excluded['predicted_positive']['count']:,} are predicted {account['classes'][1]}, and "
        f"{excluded['abstained']['count']:,} get no answer. A negative answer does not rule out "
        "these diagnoses."
    )
    return PageFinding(
        "What about excluded diagnoses?",
        f"{format_rate(negative['value'])} are predicted negative",
        "problem" if negative["count"] else "clear",
        [(format_list(names) if names else "", text)],
    )


def _list_names(results: dict[str, dict[str, Any]], outcome: str) -> list[str]:
    return [name for name, result in results.items() if result["outcome"] == outcome]
