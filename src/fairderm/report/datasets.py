"""Tables of the data sets, their masks and their artifact labels."""

from typing import Any

import pandas as pd

from fairderm.data.census import describe_problems, format_counts
from fairderm.report.blocks import Column, Table
from fairderm.report.formatting import UNDEFINED, format_numbers
from fairderm.report.results import DatasetSummary

MAX_SHOWN_CLASSES = 10
ORIGINS = ("given", "inferred", "none")


def _describe_exclusions(dataset: DatasetSummary) -> str:
    """Return the `left_out` value of `data-sets.csv`."""
    sentences, skipped = describe_problems(dataset.meta["counts"]), dataset.meta["skipped"]
    if dataset.excluded_from_trap:
        sentences.append(f"Not in the trap sets: {format_counts(dataset.excluded_from_trap)}")
    if skipped["images"]:
        for name, counts in {"class": skipped["classes"], **skipped["groups"]}.items():
            sentences.append(f"Lost by {name}: {format_counts(counts)}")
    return ". ".join(sentences) or "Nothing"


def build_dataset_table(datasets: list[DatasetSummary]) -> Table:
    """Tabulate the role, size, classes, licence and exclusions of each of `datasets`."""
    data = pd.DataFrame(
        {"data": dataset.name, "source": dataset.meta["name"], "role": dataset.role}
        | {name: dataset.meta[name] for name in ("kind", "images", "licence", "credit")}
        | {"classes": format_counts(dataset.meta["classes"])}
        | {"left_out": _describe_exclusions(dataset)}
        for dataset in datasets
    )
    classes = [
        format_counts(counts) if len(counts) <= MAX_SHOWN_CLASSES else f"{len(counts)} classes"
        for counts in (dataset.meta["classes"] for dataset in datasets)
    ]
    attributions = [
        ". ".join(filter(None, pair)) for pair in data[["licence", "credit"]].fillna("").values
    ]
    return Table(
        "data-sets",
        "Data sets",
        "As in Table 2 of Bissoto et al. Counts are of the included images.",
        data,
        [
            Column("Data set", data["data"] + " (" + data["source"] + ")", "prose"),
            Column("Role", data["role"].str.replace("outside test", "external test set"), "prose"),
            Column("Image type", data["kind"], "name"),
            Column("Images", data["images"].map("{:,}".format)),
            Column("Classes", classes, "prose"),
            Column("Licence and credit", attributions, "prose"),
            Column("Exclusions and notes", data["left_out"], "prose"),
        ],
    )


def build_annotation_table(datasets: list[DatasetSummary]) -> Table:
    """Count the masks and artifact labels of each of `datasets`, by origin."""
    headings = {f"masks_{origin}": f"Masks: {origin}" for origin in (*ORIGINS, "empty")}
    headings |= {f"artifacts_{origin}": f"Artifact labels: {origin}" for origin in ORIGINS}
    rows = [
        {"data": dataset.name}
        | {f"masks_{origin}": count for origin, count in dataset.mask_counts.items()}
        | {f"artifacts_{origin}": count for origin, count in dataset.artifact_counts.items()}
        for dataset in datasets
    ]
    data = pd.DataFrame(rows, columns=["data", *headings]).astype(dict.fromkeys(headings, "Int64"))
    count_columns = [
        Column(heading, [UNDEFINED if pd.isna(count) else f"{count:,}" for count in data[name]])
        for name, heading in headings.items()
    ]
    return Table(
        "annotations",
        "Masks and artifact labels",
        "Image counts. Given annotations came with the data, and inferred ones are model-labelled. "
        "NoiseCrop keeps the whole image if its mask is empty.",
        data,
        [Column("Data set", data["data"], "name"), *count_columns],
    )


def build_annotation_quality_table(annotation_scores: list[dict[str, Any]]) -> Table:
    """Tabulate the held-out `annotation_scores` of the segmenter and the artifact model."""
    data = pd.DataFrame(annotation_scores)
    return Table(
        "inferred-quality",
        "Quality of the inferred masks and labels",
        "On held-out lesions of the main data set. "
        "An AUC is undefined if the held-out images all have the artifact, or all lack it.",
        data,
        [
            Column("Model", data["model"], "name"),
            Column("Target", data["target"], "name"),
            Column("Metric", data["measure"], "name"),
            Column("Held-out score", format_numbers(data["value"])),
        ],
    )
