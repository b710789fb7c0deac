"""The sections on confounders, on the candidates that were compared, and on the limits."""

from fairderm.metrics.confounding import NO_SHORTCUT, SHORTCUT
from fairderm.metrics.gaps import INCONCLUSIVE
from fairderm.report.formatting import format_list, format_number
from fairderm.report.model.blocks import (
    Account,
    Block,
    Cell,
    PageSection,
    PageTable,
    Row,
    Statements,
)
from fairderm.report.model.formatting import build_number_cell, format_rate

ANSWER_BY_OUTCOME = {SHORTCUT: "yes", NO_SHORTCUT: "no", INCONCLUSIVE: "cannot tell"}
MAX_LISTED_LEVELS = 5


def build_evidence_section(account: Account) -> PageSection:
    """Return the tables behind the model's selection and the verdict on confounders."""
    rows: list[list[Block]] = []
    if account["candidates"]:
        rows.append([_build_candidate_table(account)])
    if account["confounders"]:
        rows.append([_build_confounder_table(account)])
    return PageSection("Evidence", rows)


def build_limits_section(account: Account) -> PageSection:
    """Return the limits that apply to every model, and those in the notes of `account`."""
    data, sensitivity = account["data"], account["overall"]["sensitivity"]
    items = [
        (
            "Use",
            "For research. This is not a medical device, has had no clinical validation, and must "
            "not be used to diagnose anyone or to decide on their care.",
        ),
        (
            "Population",
            "The figures hold for images like the test images. Test the model again for another "
            "clinic, camera or population.",
        ),
        (
            "Prevalence",
            f"{format_rate(account['prevalence']['value'])} of the test images are positive. Where "
            "positives are rarer, the positive predictive value is lower, and the probabilities "
            "are too high.",
        ),
    ]
    target = account["target_sensitivity"]
    if target and sensitivity["high"] is not None and sensitivity["high"] < target:
        text = f"In the test it is below the target of {100 * target:g}% by more than chance."
        items.insert(1, ("Sensitivity", text))
    if excluded := [name for name, label in account["diagnoses"].items() if label is None]:
        items.append(("Scope", f"The task excludes {format_list(excluded)}."))
    if not (account["confounders"] or account.get("image_tests")):
        items.append(("Confounders", "Reliance on artifacts or on the clinic was not tested."))
    if data.get("name") or data.get("licence"):
        text = (
            f"{data.get('name') or 'Not named'}, licence: {data.get('licence') or 'not stated'}. "
            "Treat the model as bound by it. Pretrained weights have a licence of their own."
        )
        items.append(("Data", text))
    items += [("Note", note) for note in account["notes"]]
    return PageSection("Limits", [[Statements(items)]])


def _build_candidate_table(account: Account) -> PageTable:
    rows = [
        Row(
            [
                Cell(candidate["name"], "selected" if candidate.get("selected") else ""),
                Cell(candidate.get("note") or ""),
                Cell(format_number(candidate.get("auc"))),
            ],
            is_emphasized=bool(candidate.get("selected")),
        )
        for candidate in account["candidates"]
    ]
    headings = ["Candidate", "Note", "Validation AUC"]
    caption = "The test images had no part in this comparison."
    return PageTable("Candidates compared", headings, rows, caption, text_column_count=2)


def _build_confounder_table(account: Account) -> PageTable:
    result, rows = account["confounders"], []
    for name, test in result["by_confounder"].items():
        outcome, levels = test["outcome"], test["positive_levels"]
        cells = [
            Cell(name),
            Cell(ANSWER_BY_OUTCOME[outcome], is_problem=outcome == SHORTCUT),
            Cell(
                ", ".join(levels) if len(levels) <= MAX_LISTED_LEVELS else f"{len(levels)} values"
            ),
            Cell(f"{test['agreeing']['images']:,} / {test['conflicting']['images']:,}"),
            *(build_number_cell(test[key]) for key in ("agreeing", "conflicting", "difference")),
        ]
        rows.append(Row(cells))
    headings = [
        "Confounder",
        "Relied on",
        "More often positive if",
        "Agreeing / conflicting images",
    ]
    headings += ["AUC, agreeing", "AUC, conflicting", "Difference"]
    caption = (
        "An image agrees if the confounder points to its true class. A model that ignores the "
        "confounder has the same AUC on both sets. The differences' intervals allow for the number "
        "of confounders. A difference can also arise if the confounder accompanies harder lesions. "
        f"The confounders alone give an AUC of {format_number(result['confounder_auc'])}."
    )
    title = f"Confounders tested ({len(rows)})"
    return PageTable(title, headings, rows, caption, text_column_count=3, is_collapsed=True)
