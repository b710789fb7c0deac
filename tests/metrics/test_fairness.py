import numpy as np
import pandas as pd
import pytest
from fairlearn.metrics import MetricFrame, true_negative_rate, true_positive_rate
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import hypergeom
from sklearn.metrics import precision_recall_fscore_support

from fairderm.errors import InputError
from fairderm.metrics.audit import audit, paired_difference
from fairderm.metrics.fairness import compute_fairness_scores, compute_group_scores
from fairderm.metrics.group_audit import compute_audit


def simulate_predictions(
    seed=0, clusters=300, classes=2, groups=2, max_sizes=(1, 1), label_noise=0.0, gap=0.0
):
    """Errors are correlated within a cluster. Group 0 differs in prevalence and in cluster size."""
    rng = np.random.default_rng(seed)
    group = rng.integers(groups, size=clusters)
    cluster = np.repeat(range(clusters), rng.integers(np.where(group, *max_sizes)) + 1)
    label = (classes * rng.random(clusters) ** np.where(group, 1, 2)).astype(int)[cluster]
    row_count = len(cluster)
    label = np.where(
        rng.random(row_count) < label_noise, rng.integers(classes, size=row_count), label
    )
    error_scores = np.where(
        rng.random(row_count) < 0.9, rng.random(clusters)[cluster], rng.random(row_count)
    )
    is_correct = error_scores < 0.7 - gap * (group[cluster] == 0)
    incorrect_label = (label + rng.integers(1, classes, size=row_count)) % classes
    return pd.DataFrame(
        {
            "labels": label,
            "predictions": np.where(is_correct, label, incorrect_label),
            "groups": group[cluster],
            "clusters": cluster,
        }
    )


@pytest.mark.parametrize(("classes", "groups"), [(2, 2), (4, 2), (3, 3)])
def test_gaps_match_fairlearn(classes, groups):
    table = simulate_predictions(classes=classes, groups=groups).drop(columns="clusters")
    gaps = []
    for name in range(classes):
        rates = MetricFrame(
            metrics={"tnr": true_negative_rate, "tpr": true_positive_rate},
            y_true=(table.labels == name).astype(int),
            y_pred=(table.predictions == name).astype(int),
            sensitive_features=table.groups,
        )
        gaps.append([*rates.difference(), np.ptp(rates.by_group.tpr + 1 - rates.by_group.tnr)])
    result = compute_fairness_scores(**table)
    assert [result["eopp0"], result["eopp1"], result["eodd"]] == pytest.approx(
        np.mean(gaps, axis=0)
    )


def test_group_scores_match_scikit_learn_with_rare_classes():
    table = simulate_predictions(clusters=60, classes=30).drop(columns="clusters")
    expected = np.array(
        [
            precision_recall_fscore_support(
                rows.labels, rows.predictions, average="macro", zero_division=0
            )[:3]
            for _, rows in table.groupby("groups")
        ]
    )
    scores, by_group = compute_fairness_scores(**table), compute_group_scores(**table)
    for name, values in zip(("precision", "recall", "f1"), expected.T, strict=True):
        assert [by_group[group][name] for group in "01"] == pytest.approx(values)
        assert scores[name] == pytest.approx(values.mean())
        assert scores[f"{name}_diff"] == pytest.approx(np.ptp(values))


def test_class_missing_from_one_group_is_counted_and_excluded():
    scores = compute_fairness_scores(labels=[*"aaaab"], predictions=[*"abaab"], groups=[*"ffmmm"])
    assert (scores["eopp1"], scores["undefined_classes"]) == (0.5, 1)


def test_rows_without_group_are_counted_and_excluded():
    table = simulate_predictions().astype({"groups": object})
    table.loc[:2, "groups"] = [None, np.nan, ""]
    result = audit(**table)
    expected = audit(**table[3:]).to_dict() | {"without_group": 3, "overall": result.overall}
    assert result.to_dict() == expected
    assert result.overall["abstention_rate"]["total"] == len(table)


def test_single_class_predictions_are_flagged():
    result = audit(**simulate_predictions().assign(predictions=0))
    assert result.scores["one_class"] == 1
    assert "one class for everyone" in result.verdict


@pytest.mark.parametrize("group", ["f", None])
def test_gaps_are_nan_with_fewer_than_two_groups(group):
    table = simulate_predictions().assign(groups=group).rename(columns=lambda name: name[:-1])
    result = compute_audit(table, table["group"])
    assert np.isnan(list(result.to_dict()["eopp1"].values())).all()
    assert "No gap can be measured" in str(result)


def test_audit_rejects_unequal_lengths():
    with pytest.raises(InputError, match="2 labels, 1 predictions"):
        audit(labels=[0, 1], predictions=[0], groups=["f", "m"])


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.integers(0, 1000), st.permutations("abc"), st.booleans())
def test_audit_is_invariant_to_row_order_and_names(seed, names, clustered):
    table = simulate_predictions(
        seed, clusters=60, classes=3, groups=3, max_sizes=(4, 9), label_noise=0.4
    )
    table.loc[::17, "groups"] = 1
    shuffled = table.sample(frac=1, random_state=seed)
    shuffled = shuffled.assign(
        groups=shuffled.groups.map(dict(enumerate(names))), clusters=1000 - shuffled.clusters
    )
    first, second = (
        audit(**rows.drop(columns=[] if clustered else "clusters"), draws=50)
        for rows in (table, shuffled)
    )
    assert first.p_overall == second.p_overall
    for name, estimate in first.estimates.items():
        assert second.estimates[name] == pytest.approx(estimate)


def test_null_distribution_matches_hypergeometric():
    # Only class 1 has errors: 30 of its 50 images are correct, and group f has 20 of the 50.
    labels = [1] * 50 + [0] * 10
    predictions = [1] * 9 + [0] * 11 + [1] * 21 + [0] * 19
    groups = ["f"] * 20 + ["m"] * 35 + ["f"] * 5
    result = audit(labels=labels, predictions=predictions, groups=groups, draws=20_000)
    true_positives = np.arange(21)
    gaps, probabilities = (
        abs(true_positives / 20 - (30 - true_positives) / 30) / 2,
        hypergeom(50, 30, 20).pmf(true_positives),
    )
    eopp1 = result.estimates["eopp1"]
    assert eopp1["null_mean"] == pytest.approx(gaps @ probabilities, abs=0.001)
    assert eopp1["p_value"] == pytest.approx(probabilities[gaps > gaps[9] - 1e-9].sum(), abs=0.01)


def test_intervals_match_naive_cluster_bootstrap():
    table = simulate_predictions(
        clusters=200, classes=3, max_sizes=(5, 5), label_noise=0.2, gap=0.3
    )
    estimates = audit(**table, draws=4000).estimates
    members = list(table.groupby("clusters").indices.values())
    resampled = pd.DataFrame(
        compute_fairness_scores(
            **table.iloc[np.concatenate([members[index] for index in resample]), :3]
        )
        for resample in np.random.default_rng(1).integers(200, size=(600, 200))
    )
    for name, estimate in estimates.items():
        expected = resampled[name].quantile([0.025, 0.975]).tolist()
        assert [estimate["low"], estimate["high"]] == pytest.approx(expected, abs=0.02)


@pytest.mark.slow
@pytest.mark.parametrize(
    "design",
    [
        {},
        {"max_sizes": (2, 8)},
        {"max_sizes": (3, 8), "label_noise": 0.3},
        {"max_sizes": (15, 25), "label_noise": 0.5, "classes": 6, "clusters": 100},
    ],
    ids=["independent", "lesions", "patients", "heterogeneous patients"],
)
def test_permutation_test_controls_false_positive_rate_and_detects_gap(design):
    results = [
        audit(**simulate_predictions(seed, **design), draws=99, seed=seed) for seed in range(200)
    ]
    assert 0.01 <= np.mean([result.p_overall < 0.05 for result in results]) <= 0.09
    assert (
        0.01 <= np.mean([result.estimates["eopp1"]["p_value"] < 0.05 for result in results]) <= 0.09
    )
    assert "differently" in audit(**simulate_predictions(**design, gap=0.4)).verdict


def test_paired_difference_subtracts_second_from_first_on_same_resamples():
    table = simulate_predictions(gap=0.4)
    arguments = {"labels": table.labels, "groups": table.groups, "clusters": table.clusters}
    zero_difference = paired_difference(
        first=table.predictions, second=table.predictions, **arguments
    )
    assert all(
        estimate == {"value": 0, "low": 0, "high": 0} for estimate in zero_difference.values()
    )
    result = paired_difference(first=table.predictions, second=table.labels, **arguments)
    assert result["eopp1"]["value"] == pytest.approx(audit(**table).scores["eopp1"])
    assert result["eopp1"]["low"] > 0 > result["f1"]["high"]
