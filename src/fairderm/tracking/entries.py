"""The MLflow name, parameters, tags and metrics of a record. All keys here are stored formats."""

import re
from typing import Any

from fairderm.evaluation.results import Evaluation
from fairderm.study.records import Record

EXPERIMENT_BY_BRANCH = {
    "release": "release",
    "trap": "trap sets",
    "fairness": "fairness",
    "search": "search",
    "artifacts": "artifacts and masks",
    "masks": "artifacts and masks",
}
REPORT_EXPERIMENT = "reports"
GAP_METRICS = ("eopp0", "eopp1", "eodd")
SET_METRICS = (
    "auc",
    "auc_low",
    "auc_high",
    "auc_weighted",
    "accuracy",
    "sensitivity",
    "specificity",
    "calibration_error",
)
ORACLE_NOTE = "Tuned on test data: an upper bound that must not be deployed."
PHANTOM_NOTE = "Trained on synthetic phantoms. These metrics do not apply to real skin."
MetricValues = dict[str, float | None]


def escape_metric_name(text: str) -> str:
    """Return `text` in the characters that MLflow allows in one segment of a metric name."""
    return re.sub(r"[^\w\- ]", lambda match: f"_{ord(match[0]):x}_", text)[:100]


def format_run_name(record: Record, phantom: bool) -> str:
    """Return the display name of `record`, with a suffix if its data is `phantom`."""
    parts = [record.method]
    if record.branch == "fairness":
        parts.append(record.task)
    if record.bias is not None:
        parts.append(f"bias {record.bias:g}")
    if record.branch == "release":
        parts.append(f"release model of {record.task}")
    elif record.branch == "search":
        parts.append(f"trial {record.run}" if record.parent else "search")
    else:
        parts.append(f"run {record.run}")
    return ", ".join(parts) + (" (phantoms)" if phantom else "")


def build_run_params(record: Record, description: dict[str, Any]) -> dict[str, str]:
    """Return the MLflow parameters of `record`. `description` is its `run.json`, or empty."""
    options = {f"option.{name}": value for name, value in description.get("options", {}).items()}
    settings: dict[str, Any] = {
        name: description.get(name) for name in ("classes", "confounders", "seed")
    }
    for section in ("architecture", "recipe"):
        settings |= description.get(section, {})
    settings |= {f"augment.{name}": value for name, value in settings.pop("augment", {}).items()}
    settings |= {f"images.{name}": value for name, value in description.get("images", {}).items()}
    settings.pop("weights", None)  # A machine-specific path.
    identity = {name: getattr(record, name) for name in ("method", "task", "run", "attribute")}
    identity["bias"] = None if record.bias is None else f"{record.bias:g}"
    params = settings | options | record.params | identity | {"data_hash": description.get("data")}
    return {name: str(value) for name, value in params.items() if value is not None}


def build_run_tags(
    record: Record, description: dict[str, Any], notes: dict[str, Any]
) -> dict[str, str]:
    """Return the descriptive MLflow tags of `record`.

    Args:
        record: The run to describe.
        description: Its `run.json`, or an empty dict if it has no run directory.
        notes: The data set's `name`, its `phantom` flag, and the Git `commit`.
    """
    remarks = [record.note, record.oracle and ORACLE_NOTE, notes["phantom"] and PHANTOM_NOTE]
    tags = {
        "oracle": str(record.oracle).lower(),
        "phantom": str(bool(notes["phantom"])).lower(),
        "data": notes.get("name"),
        "folder": record.folder,
        "hardware": description.get("hardware"),
        "state": record.state if record.branch == "search" else None,
        "mlflow.source.name": "fairderm",
        "mlflow.source.git.commit": notes.get("commit"),
        "mlflow.note.content": " ".join(remark for remark in remarks if remark),
    }
    return {name: str(value) for name, value in tags.items() if value}


def get_evaluation_metrics(record: Record, evaluation: Evaluation) -> MetricValues:
    """Return the metrics of `record` in `evaluation`, named as in the report's tables."""
    metrics: MetricValues = {}
    for scores in evaluation.scores:
        prefix, set_name = get_view_prefix(scores["view"]), scores["set"]
        is_external = set_name not in ("val", "test")
        for name in set(SET_METRICS) & set(scores):
            external_key = f"outside/{escape_metric_name(set_name)}/{name}"
            metrics[prefix + (external_key if is_external else f"{name}_{set_name}")] = scores[name]
    if record.branch == "trap":
        for prefix in map(get_view_prefix, evaluation.views):
            val_auc, test_auc = metrics.get(f"{prefix}auc_val"), metrics.get(f"{prefix}auc_test")
            metrics[f"{prefix}auc_worst"] = (
                None if val_auc is None or test_auc is None else min(val_auc, test_auc)
            )

    for audit in evaluation.audits:
        attribute = audit["attribute"]
        prefix = "" if attribute == record.attribute else f"by {escape_metric_name(attribute)}/"
        if audit["set"] == "val":
            metrics |= {f"{prefix}{name}_val": audit[name]["value"] for name in ("f1", "eopp1")}
            continue
        metrics |= {prefix + name: audit[name]["value"] for name in ("f1", *GAP_METRICS)}
        for name in GAP_METRICS:
            for statistic in ("low", "high", "null_mean", "p_value"):
                metrics[f"{prefix}{name}_{statistic}"] = audit[name][statistic]
    return metrics


def get_view_prefix(view: str) -> str:
    """Return the prefix of the metric names of `view`. The plain view has none."""
    return "" if view == "plain" else f"{view}/"
