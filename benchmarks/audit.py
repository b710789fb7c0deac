"""Time the fairness audit against fairlearn, or measure its error rates by simulation.

python benchmarks/audit.py --json
python benchmarks/audit.py --json --false-alarms 1000
python benchmarks/audit.py --json --verdicts 200
"""

import argparse
import json
import logging
import os
import platform
import subprocess
import sys
import tempfile
import timeit
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
from fairlearn.metrics import MetricFrame, true_negative_rate, true_positive_rate
from scipy.optimize import brentq
from scipy.special import ndtr, ndtri

from fairderm.metrics.auc import compute_auc_interval
from fairderm.metrics.audit import audit
from fairderm.metrics.confounding import AUC_MARGIN, assess_confounders
from fairderm.metrics.fairness import GAPS
from fairderm.metrics.gaps import DEFAULT_MARGIN
from fairderm.metrics.proportions import SIGNIFICANCE_LEVEL

RESAMPLE_COUNT = 200
DESIGNS = {
    "single_images": {"cluster_count": 1000},
    "lesions": {"cluster_count": 500, "max_sizes": (2, 8)},
    "patients": {"cluster_count": 500, "max_sizes": (3, 8), "relabel_rate": 0.3},
    "large_patients": {
        "cluster_count": 100,
        "max_sizes": (15, 25),
        "relabel_rate": 0.5,
        "class_count": 6,
    },
}
GROUP_DESIGNS = {
    "two_groups_small": {"patient_count": 150},
    "two_groups_large": {"patient_count": 3000},
    "five_groups_small": {"patient_count": 150, "max_size": 6, "weights": (8, 5, 4, 2, 1)},
    "five_groups_large": {"patient_count": 3000, "max_size": 6, "weights": (8, 5, 4, 2, 1)},
    "few_large_patients": {"patient_count": 40, "max_size": 30},
    "two_attributes": {"patient_count": 1500, "max_size": 4, "attribute_count": 2},
    "four_classes": {"patient_count": 1500, "max_size": 4, "class_count": 4},
}
CONFOUNDER_DESIGNS = {
    "small": {"patient_count": 150, "max_size": 4},
    "large": {"patient_count": 2000, "max_size": 4},
    "seven_confounders": {"patient_count": 1000, "confounder_count": 7},
    "independent_of_label": {"patient_count": 1000, "agreement": 0.5},
    "almost_the_label": {"patient_count": 500, "agreement": 0.985},
}
# An effect just above the margin is the one that is most often ruled out in error.
MARGIN_EXCESS = 0.005


def simulate_predictions(
    seed, *, cluster_count, class_count=2, max_sizes=(1, 1), relabel_rate=0.0, gap=0.0
):
    """Return a table of `audit`'s arguments for a model with an accuracy of 70%.

    The two groups differ in prevalence, and errors are correlated within a cluster.

    Args:
        seed: The random seed.
        cluster_count: The number of clusters.
        class_count: The number of classes.
        max_sizes: The maximum cluster size in group 1 and in group 0.
        relabel_rate: The probability that an image's class is independent of its cluster's.
        gap: The accuracy lost in group 0.
    """
    rng = np.random.default_rng(seed)
    cluster_groups = rng.integers(2, size=cluster_count)
    cluster_sizes = rng.integers(np.where(cluster_groups, *max_sizes)) + 1
    clusters = np.repeat(range(cluster_count), cluster_sizes)
    row_count, groups = len(clusters), cluster_groups[clusters]
    quantiles = rng.random(cluster_count) ** np.where(cluster_groups, 1, 2)
    labels = (class_count * quantiles).astype(int)[clusters]
    is_relabelled = rng.random(row_count) < relabel_rate
    labels = np.where(is_relabelled, rng.integers(class_count, size=row_count), labels)
    is_correlated = rng.random(row_count) < 0.9
    noise = np.where(is_correlated, rng.random(cluster_count)[clusters], rng.random(row_count))
    incorrect_labels = (labels + rng.integers(1, class_count, size=row_count)) % class_count
    predictions = np.where(noise < 0.7 - gap * (groups == 0), labels, incorrect_labels)
    return pd.DataFrame(
        {"labels": labels, "predictions": predictions, "groups": groups, "clusters": clusters}
    )


def time_repeats(function, repeat_count=3):
    """Return the median, minimum and maximum seconds of `repeat_count` calls of `function`."""
    durations = timeit.repeat(function, setup="gc.enable()", number=1, repeat=repeat_count)
    return {"median": float(np.median(durations)), "least": min(durations), "most": max(durations)}


def measure_speed():
    """Return the durations of the audit, fairlearn's bootstrap, the AUC interval and the CLI."""
    table = simulate_predictions(0, cluster_count=3000)
    audit_seconds = time_repeats(lambda: audit(**table, draws=RESAMPLE_COUNT))
    fairlearn_seconds = time_repeats(
        lambda: MetricFrame(
            metrics={"tpr": true_positive_rate, "tnr": true_negative_rate},
            y_true=table.labels,
            y_pred=table.predictions,
            sensitive_features=table.groups,
            n_boot=RESAMPLE_COUNT,
            ci_quantiles=[0.025, 0.975],
            random_state=0,
        ).difference_ci()
    )
    scores = table.labels + np.random.default_rng(0).normal(size=len(table))
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "predictions.csv"
        large_table = simulate_predictions(0, cluster_count=20_000, class_count=114)
        large_table.to_csv(path, header=["label", "prediction", "group", "lesion"], index=False)
        command = [Path(sys.executable).with_name("fairderm"), "audit", path, "--json"]
        command_seconds = time_repeats(
            lambda: subprocess.run(command, check=True, capture_output=True)
        )
    return {
        "audit_ratio": fairlearn_seconds["median"] / audit_seconds["median"],
        "audit_200_draws_seconds": audit_seconds,
        "fairlearn_200_draws_seconds": fairlearn_seconds,
        "audit_1000_draws_seconds": time_repeats(lambda: audit(**table)),
        "auc_interval_seconds": time_repeats(
            lambda: compute_auc_interval(table.labels, scores, table.clusters)
        ),
        "command_20000_rows_114_classes_seconds": command_seconds,
        "machine": f"{platform.machine()}, {os.cpu_count()} cores",
    }


def compute_rejection_rates(table_count, design):
    """Return, for each p-value, the fraction of simulated tables in which it is significant."""
    results = [
        audit(**simulate_predictions(seed, **design), draws=RESAMPLE_COUNT, seed=seed)
        for seed in range(table_count)
    ]
    p_values = pd.DataFrame(
        {name: result.estimates[name]["p_value"] for name in GAPS} | {"verdict": result.p_overall}
        for result in results
    )
    return (p_values < SIGNIFICANCE_LEVEL).mean().to_dict()


def measure_error_rates(table_count):
    """Return each design's false positive rates, and its power for an accuracy gap of 0.2."""
    return {
        name: {
            "fair": compute_rejection_rates(table_count, design),
            "gap_of_0.2": compute_rejection_rates(max(table_count // 10, 1), design | {"gap": 0.2}),
        }
        for name, design in DESIGNS.items()
    }


def simulate_patients(rng, patient_count, max_size):
    """Return each image's patient, and standard normal noise that has 70% patient variance."""
    patients = np.repeat(range(patient_count), rng.integers(max_size, size=patient_count) + 1)
    patient_noise = rng.normal(size=patient_count)[patients]
    return patients, 0.7**0.5 * patient_noise + 0.3**0.5 * rng.normal(size=len(patients))


def simulate_group_outcome(
    seed, gap, *, patient_count, max_size=1, weights=(1, 1), attribute_count=1, class_count=2
):
    """Audit a model whose recall is 0.9 for class 1 and 0.8 for the others.

    Args:
        seed: The random seed.
        gap: The recall of class 1 that is lost in the last group of the first attribute.
        patient_count: The number of patients.
        max_size: The maximum number of images per patient.
        weights: The groups' relative sizes. Their prevalences differ too.
        attribute_count: The number of independent attributes.
        class_count: The number of classes.

    Returns:
        The first attribute's outcome. If `gap` is 0, it is `gap` when that of any audit is.
    """
    rng = np.random.default_rng(seed)
    patients, noise = simulate_patients(rng, patient_count, max_size)
    probabilities = np.divide(weights, sum(weights))
    groups = {
        f"attribute {index}": rng.choice(len(weights), patient_count, p=probabilities)[patients]
        for index in range(attribute_count)
    }
    first_groups = groups["attribute 0"]
    prevalences = np.linspace(0.2, 0.45, len(weights))[first_groups]
    is_correlated = rng.random(len(patients)) < 0.8
    quantiles = np.where(is_correlated, rng.random(patient_count)[patients], rng.random(len(noise)))
    other_labels = rng.choice([0, *range(2, class_count)], patient_count)[patients]
    labels = np.where(quantiles < prevalences, 1, other_labels)
    recalls = np.where(labels == 1, 0.9 - gap * (first_groups == len(weights) - 1), 0.8)
    result = audit(
        labels=labels,
        predictions=np.where(noise < ndtri(recalls), labels, (labels + 1) % class_count),
        groups=groups,
        clusters=patients,
        # With two classes, the outcome does not depend on the resamples.
        draws=1 if class_count == 2 else RESAMPLE_COUNT,
        seed=seed,
    )
    audits = result.audits.values() if attribute_count > 1 else [result]
    outcomes = [attribute_audit.outcome for attribute_audit in audits]
    return "gap" if not gap and "gap" in outcomes else outcomes[0]


def simulate_confounder_outcome(
    seed, effect, *, patient_count, max_size=1, confounder_count=1, agreement=0.7
):
    """Return the verdict on the confounders for a model with an AUC of about 0.9.

    Args:
        seed: The random seed.
        effect: The true AUC on images that agree with the first confounder, minus that on the rest.
        patient_count: The number of patients.
        max_size: The maximum number of images per patient.
        confounder_count: The number of binary confounders. Each is constant within a patient.
        agreement: The probability that the first confounder equals an image's label.
    """
    rng, separation = np.random.default_rng(seed), 1.8
    patients, noise = simulate_patients(rng, patient_count, max_size)
    confounders = pd.DataFrame(rng.integers(2, size=(patient_count, confounder_count))[patients])
    is_positive = confounders[0].to_numpy() == (rng.random(len(patients)) < agreement)

    def compute_excess_effect(shift):
        return ndtr((separation + shift) / 2**0.5) - ndtr((separation - shift) / 2**0.5) - effect

    shift = brentq(compute_excess_effect, -1, separation)
    scores = separation * is_positive + shift * confounders[0].to_numpy() + noise
    return assess_confounders(is_positive, scores, patients, confounders)["outcome"]


def compute_outcome_rates(simulate_outcome, effect, design, study_count):
    """Return the fraction of `study_count` seeds for which `simulate_outcome` has each result."""
    counts = Counter(simulate_outcome(seed, effect, **design) for seed in range(study_count))
    return {outcome: count / study_count for outcome, count in sorted(counts.items())}


def measure_verdict_rates(study_count):
    """Return each design's outcome rates without an effect, and with one just above the margin."""
    logging.getLogger("fairderm").setLevel(logging.ERROR)
    verdicts = {
        "groups": (simulate_group_outcome, GROUP_DESIGNS, DEFAULT_MARGIN),
        "confounders": (simulate_confounder_outcome, CONFOUNDER_DESIGNS, AUC_MARGIN),
    }
    return {
        verdict: {
            name: {
                f"effect_{effect:g}": compute_outcome_rates(simulate, effect, design, study_count)
                for effect in (0, margin + MARGIN_EXCESS)
            }
            for name, design in designs.items()
        }
        for verdict, (simulate, designs, margin) in verdicts.items()
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true", help="Print one line of JSON.")
    parser.add_argument(
        "--false-alarms",
        type=int,
        dest="table_count",
        help="Measure error rates on this many simulated tables, instead of speed.",
    )
    parser.add_argument(
        "--verdicts",
        type=int,
        dest="study_count",
        help="Measure the rate of each verdict on this many simulated studies of each kind.",
    )
    options = parser.parse_args()
    if options.study_count:
        results = measure_verdict_rates(options.study_count)
    elif options.table_count:
        results = measure_error_rates(options.table_count)
    else:
        results = measure_speed()
    print(json.dumps(results, indent=None if options.json else 1))


if __name__ == "__main__":
    main()
