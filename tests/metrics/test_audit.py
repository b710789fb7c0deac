import numpy as np
import pandas as pd
import pytest
from fairlearn.metrics import (
    MetricFrame,
    false_positive_rate_difference,
    true_positive_rate_difference,
)
from scipy.special import expit
from scipy.stats import binomtest
from sklearn.metrics import brier_score_loss, precision_score, recall_score, roc_auc_score

from fairderm import InputError, audit
from fairderm.data.class_names import infer_positive_class


@pytest.fixture
def table():
    rng = np.random.default_rng(0)
    labels = (rng.random(600) < 0.3).astype(int)
    scores = expit(2 * labels + rng.normal(size=600) - 1).round(2)
    groups = rng.choice(["a", "b", "c"], 600)
    return pd.DataFrame(
        {"labels": labels, "predictions": (scores >= 0.4) * 1, "scores": scores, "groups": groups}
    )


def build_table(*cells):
    """Each cell is a group, a label, a number of correct predictions and a number of images."""
    return pd.DataFrame(
        {"groups": group, "labels": label, "predictions": label if index < correct else 1 - label}
        for group, label, correct, total in cells
        for index in range(total)
    )


def test_group_figures_match_scikit_learn(table):
    result = audit(**table.drop(columns="predictions"), threshold=0.4, draws=20)
    for name, rows in table.groupby("groups"):
        expected = {
            "positives": rows.labels.sum(),
            "negatives": (rows.labels == 0).sum(),
            "sensitivity": recall_score(rows.labels, rows.predictions),
            "specificity": recall_score(rows.labels, rows.predictions, pos_label=0),
            "ppv": precision_score(rows.labels, rows.predictions),
            "npv": precision_score(rows.labels, rows.predictions, pos_label=0),
            "auc": roc_auc_score(rows.labels, rows.scores),
            "brier_score": brier_score_loss(rows.labels, rows.scores),
            "calibration_bias": rows.scores.mean() - rows.labels.mean(),
        }
        assert {key: result.by_group[name][key] for key in expected} == pytest.approx(expected)
    assert "sensitivity" in str(result)


def test_gaps_and_their_direction_match_fairlearn(table):
    result = audit(**table, draws=20)
    arguments = {"y_true": table.labels, "y_pred": table.predictions}
    arguments["sensitive_features"] = table.groups
    assert result.scores["tpr_gap"] == pytest.approx(true_positive_rate_difference(**arguments))
    assert result.scores["fpr_gap"] == pytest.approx(false_positive_rate_difference(**arguments))
    recalls = MetricFrame(metrics=recall_score, **arguments).by_group
    gap = result.gaps["sensitivity"]
    assert (gap["lower_group"], gap["higher_group"]) == (recalls.idxmin(), recalls.idxmax())


@pytest.mark.parametrize("correct_count", [0, 7, 20])
def test_interval_of_independent_images_is_clopper_pearson(correct_count):
    table = build_table(("a", 1, correct_count, 20), ("b", 1, 5, 10), ("b", 0, 5, 10))
    group = audit(**table, draws=20).by_group["a"]
    expected = binomtest(correct_count, 20).proportion_ci()
    assert [group["sensitivity_low"], group["sensitivity_high"]] == pytest.approx(list(expected))


def test_copies_within_a_cluster_do_not_narrow_intervals(table):
    table["clusters"] = table.index
    original, copied = (audit(**rows, draws=20) for rows in (table, pd.concat([table] * 10)))
    for name, estimate in original.overall.items():
        for bound in ("low", "high"):
            assert copied.overall[name][bound] == pytest.approx(estimate[bound])


def test_auc_interval_of_a_small_separable_group_is_wide():
    scores = np.tile(np.linspace(0, 1, 10), 2)
    result = audit(labels=scores > 0.5, scores=scores, groups=np.repeat(["a", "b"], 10), draws=20)
    assert result.by_group["a"]["auc"] == 1
    assert result.by_group["a"]["auc_low"] < 0.6


def test_groups_are_ranked_by_error_rate_and_not_by_f1():
    cells = [("rare", 1, 20, 22), ("rare", 0, 800, 1000), ("common", 1, 305, 500)]
    result = audit(**build_table(*cells, ("common", 0, 400, 500)), draws=20)
    assert result.by_group["rare"]["f1"] < result.by_group["common"]["f1"]
    assert result.ranking == ["common", "rare"]


def test_inconclusive_audit_concludes_with_the_images_needed():
    table = build_table(("a", 1, 18, 20), ("a", 0, 32, 40), ("b", 1, 17, 20), ("b", 0, 32, 40))
    result = audit(**table, draws=20)
    assert result.outcome == "inconclusive"
    assert f"{result.images_needed:,} images" in result.verdict
    enlarged = pd.concat([table] * round(result.images_needed / len(table)))
    assert audit(**enlarged, draws=20).outcome != "inconclusive"


def test_no_gap_needs_both_classes_in_every_group():
    cells = [(group, label, 900, 1000) for group in "ab" for label in (0, 1)]
    result = audit(**build_table(*cells), draws=20)
    assert (result.outcome, result.images_needed) == ("no_gap", None)
    assert "10 percentage points" in result.verdict
    assert audit(**build_table(*cells), margin=0.01, draws=20).outcome == "inconclusive"
    assert audit(**build_table(*cells, ("c", 0, 900, 1000)), draws=20).outcome == "inconclusive"


def test_outcome_allows_for_the_number_of_attributes():
    table = build_table(("a", 1, 90, 100), ("b", 1, 77, 100), ("a", 0, 90, 100), ("b", 0, 90, 100))
    assert audit(**table, draws=20).outcome == "gap"
    groups = {"first": table.groups, "second": np.resize(["c", "d"], 400)}
    result = audit(labels=table.labels, predictions=table.predictions, groups=groups, draws=20)
    assert result.audits["first"].outcome == "inconclusive"
    assert "By first & second" in str(result)


def test_abstentions_are_counted_and_are_not_a_class(table):
    is_abstained = (table.groups == "a") & (table.index % 3 == 0)
    table["predictions"] = table.predictions.astype(object).mask(is_abstained, "abstain")
    result, answered = audit(**table, draws=20), audit(**table[~is_abstained], draws=20)
    group = result.by_group["a"]
    assert result.estimates == answered.estimates
    assert group["sensitivity"] == answered.by_group["a"]["sensitivity"]
    assert (group["abstained"], group["images"]) == (is_abstained.sum(), sum(table.groups == "a"))
    assert "abstains more often in “a”" in result.verdict
    assert audit(**table, threshold=0.1, draws=20).by_group["a"]["abstained"] == group["abstained"]


def test_group_without_answers_is_listed(table):
    table["predictions"] = table.predictions.astype(object).mask(table.groups == "a", "abstain")
    result = audit(**table, draws=20)
    assert (result.by_group["a"]["abstention_rate"], result.outcome) == (1, "gap")
    assert "undefined" in str(result)


def test_positive_classes_merge_diagnoses(table):
    labels = np.where(table.labels, np.resize(["mel", "bcc"], 600), np.resize(["nv", "df"], 600))
    arguments = {"labels": labels, "scores": table.scores, "groups": table.groups, "draws": 20}
    result = audit(**arguments, positive=["MEL", "bcc"], threshold=0.4)
    assert result.overall == audit(**table, draws=20).overall
    expected = table.predictions[labels == "bcc"].mean()
    assert result.by_diagnosis["bcc"]["predicted_positive"]["value"] == pytest.approx(expected)
    with pytest.raises(InputError, match="--positive"):
        audit(**arguments)


def test_many_classes_have_an_outcome_and_a_direction():
    labels, groups = np.resize([*"abc"], 600), np.repeat(["x", "y"], 300)
    predictions = np.where((labels == "c") & (groups == "y"), "a", labels)
    result = audit(labels=labels, predictions=predictions, groups=groups, draws=99)
    assert (result.outcome, result.ranking) == ("gap", ["y", "x"])
    assert "Recall of c is lower in “y”" in str(result).replace("\n", " ")


@pytest.mark.parametrize(
    ("classes", "expected"),
    [
        (("benign", "cancer"), "cancer"),
        (("0", "1"), "1"),
        (("bcc", "non-bcc"), "bcc"),
        (("Melanoma", "keratosis"), "Melanoma"),
        (("1", "2"), None),
    ],
)
def test_positive_class_is_inferred_from_names(classes, expected):
    assert infer_positive_class(*classes) == infer_positive_class(*classes[::-1]) == expected


@pytest.mark.parametrize(
    "convert",
    [list, np.asarray, pd.Categorical, pd.Series.to_frame, lambda column: np.c_[column]],
    ids=["list", "array", "categorical", "frame", "column_vector"],
)
def test_audit_accepts_any_single_column(table, convert):
    result = audit(**{name: convert(column) for name, column in table.items()}, draws=20)
    assert result.by_group == audit(**table, draws=20).by_group


def test_group_of_minus_one_is_missing(table):
    result = audit(**table.assign(groups=np.resize([0, 1, -1], 600)), draws=20)
    assert (list(result.by_group), result.scores["without_group"]) == (["0", "1"], 200)


@pytest.mark.parametrize(
    ("name", "convert", "message"),
    [
        ("groups", lambda table: table.groups.sample(frac=1, random_state=0), "index of groups"),
        ("predictions", lambda table: table.scores, "probability"),
        ("labels", lambda table: table.labels.map({0: "benign", 1: "melanoma"}), "same names"),
        ("labels", lambda table: table.labels.mask(table.index == 5), "row 5: 'labels' is empty"),
        ("scores", lambda table: np.c_[table.scores, table.scores], r"shape \(600, 2\)"),
        ("scores", lambda table: table.scores.mask(table.index == 7), "row 7.*no finite score"),
        ("groups", lambda table: table.scores, "--cut"),
        ("groups", lambda table: ["a"] * 600, "at least two groups"),
        ("clusters", lambda table: [1, 2], "600 labels, 2 clusters"),
    ],
)
def test_audit_rejects_invalid_arguments(table, name, convert, message):
    with pytest.raises(InputError, match=message):
        audit(**dict(table) | {name: convert(table)})
