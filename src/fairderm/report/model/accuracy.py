"""The sections on overall accuracy and on each diagnosis."""

from fairderm.report.formatting import format_number
from fairderm.report.model.blocks import Account, Block, Cell, Chart, PageSection, PageTable, Row
from fairderm.report.model.charts import plot_calibration, plot_roc_curve
from fairderm.report.model.formatting import (
    build_rate_cell,
    format_bounds,
    format_rate,
    format_threshold,
)

PREDICTION_HEADINGS = ["Predicted positive", "Predicted negative", "Abstained"]


def build_accuracy_section(account: Account) -> PageSection:
    """Return the ROC curve, the calibration plot, the confusion matrix and the operating points."""
    blocks: list[Block] = []
    if account["roc"]:
        caption = "The cross shows the operating point's intervals."
        if account["counts"]["abstained"]:
            caption = "The curve includes abstentions, and the operating point does not."
        blocks.append(Chart("ROC curve", plot_roc_curve(account), caption))
    if account["calibration"]:
        brier_score = format_number(account["overall"]["brier_score"]["value"])
        caption = f"On the diagonal, probabilities are accurate. Brier score {brier_score}."
        summary = f"The Brier score of the probabilities is {brier_score}."
        blocks.append(Chart("Calibration", plot_calibration(account), caption, summary))
    blocks.append(_build_confusion_matrix(account))
    if account["operating_points"]:
        blocks.append(_build_operating_points(account))
    return PageSection("Accuracy", [blocks])


def build_diagnosis_section(account: Account) -> PageSection:
    """Return the predictions for each diagnosis: positive, then excluded, then negative ones."""
    negative, positive = account["classes"]
    role_by_classes = {(positive,): "positive", (): "excluded", (negative,): "negative"}
    rows_by_role: dict[str, list[Row]] = {role: [] for role in (*role_by_classes.values(), "mixed")}
    for name, row in sorted(account["by_diagnosis"].items(), key=lambda item: -item[1]["images"]):
        role = role_by_classes.get(tuple(row["classes"]), "mixed")
        cells = [Cell(name), Cell(role), Cell(f"{row['images']:,}")]
        for key in ("predicted_positive", "predicted_negative", "abstained"):
            is_miss = key == "predicted_negative" and role != "negative" and row[key]["count"] > 0
            text = f"{row[key]['count']:,} ({format_rate(row[key]['value'])})"
            cells.append(Cell(text, format_bounds(row[key]), is_problem=is_miss))
        rows_by_role[role].append(Row(cells))
    rows = [row for role_rows in rows_by_role.values() for row in role_rows]
    # With one diagnosis per class, the table would repeat the confusion matrix.
    if len(rows) <= 2 and not rows_by_role["excluded"]:
        return PageSection("By diagnosis")
    headings = ["Diagnosis", "Counts as", "Images", *PREDICTION_HEADINGS]
    caption = (
        "Percentages are of all images, so unlike sensitivity and specificity they count the "
        "abstentions. ⚠ marks negative answers for a diagnosis that is not negative."
    )
    return PageSection(
        "By diagnosis", [[PageTable("", headings, rows, caption, text_column_count=2)]]
    )


def _build_confusion_matrix(account: Account) -> PageTable:
    counts, (negative, positive) = account["counts"], account["classes"]
    keys_by_class = {
        positive: ("true_positives", "false_negatives", "abstained_positives", "positives"),
        negative: ("false_positives", "true_negatives", "abstained_negatives", "negatives"),
    }
    rows = [
        Row([Cell(name), *(Cell(f"{counts[key]:,}") for key in keys)])
        for name, keys in keys_by_class.items()
    ]
    return PageTable("Confusion matrix", ["True class", *PREDICTION_HEADINGS, "Total"], rows)


def _build_operating_points(account: Account) -> PageTable:
    rows = []
    for point in account["operating_points"]:
        target = point["target_sensitivity"]
        cells = [
            Cell(
                f"{100 * target:g}%" if target else "", "deployed" if point["is_deployed"] else ""
            ),
            Cell(format_threshold(point["threshold"])),
            *(build_rate_cell(point[name]) for name in ("sensitivity", "specificity")),
            *(Cell(format_rate(point[name]["value"])) for name in ("ppv", "npv")),
        ]
        rows.append(Row(cells, is_emphasized=point["is_deployed"]))
    headings = ["Target sensitivity", "Threshold", "Sensitivity", "Specificity", "PPV", "NPV"]
    caption = "The thresholds were set without the test images. Abstentions are held fixed."
    return PageTable("Operating points", headings, rows, caption)
