import json

import numpy as np
import pytest
from sklearn.calibration import calibration_curve
from sklearn.metrics import (
    auc,
    brier_score_loss,
    confusion_matrix,
    precision_score,
    recall_score,
    roc_auc_score,
)

from fairderm.errors import InputError
from fairderm.report.model.account import build_account


@pytest.fixture
def labelled(inputs):
    return inputs["predictions"].join(inputs["groups"]).dropna(subset="label")


def compute_expected_figures(rows):
    answered = rows[rows.prediction != "abstain"]
    outcomes = answered.label, answered.prediction
    return {
        "sensitivity": recall_score(*outcomes, pos_label="melanoma"),
        "specificity": recall_score(*outcomes, pos_label="benign"),
        "ppv": precision_score(*outcomes, pos_label="melanoma"),
        "npv": precision_score(*outcomes, pos_label="benign"),
        "abstention_rate": 1 - len(answered) / len(rows),
        "auc": roc_auc_score(rows.label == "melanoma", rows.p_melanoma),
        "brier_score": brier_score_loss(rows.label == "melanoma", rows.p_melanoma),
    }


def test_account_survives_json_round_trip(account):
    assert json.loads(json.dumps(account, allow_nan=False)) == account


def test_overall_figures_match_scikit_learn(account, labelled):
    for name, expected in compute_expected_figures(labelled).items():
        estimate = account["overall"][name]
        assert estimate["low"] < estimate["value"] == pytest.approx(expected)
        assert estimate["value"] < estimate["high"]
    matrix = confusion_matrix(
        labelled.label, labelled.prediction, labels=["melanoma", "benign", "abstain"]
    )
    keys = "true_positives false_negatives abstained_positives "
    keys += "false_positives true_negatives abstained_negatives"
    assert [account["counts"][key] for key in keys.split()] == matrix[:2].ravel().tolist()


def test_group_figures_match_scikit_learn(account, labelled):
    labelled["sex & age"] = labelled.sex + " & " + labelled.age
    audits = account["audits"] | account["intersections"]
    assert list(audits) == ["sex", "age", "sex & age"]
    for attribute, audit in audits.items():
        for name, rows in labelled.groupby(attribute):
            expected = compute_expected_figures(rows)
            assert {key: audit["by_group"][name][key] for key in expected} == pytest.approx(
                expected
            )


def test_curves_match_scikit_learn(account, labelled):
    is_positive = labelled.label == "melanoma"
    expected_auc = roc_auc_score(is_positive, labelled.p_melanoma)
    assert auc(account["roc"]["fpr"], account["roc"]["tpr"]) == pytest.approx(expected_auc)
    observed, predicted = calibration_curve(
        is_positive, labelled.p_melanoma, n_bins=10, strategy="uniform"
    )
    assert [row["value"] for row in account["calibration"]] == pytest.approx(observed)
    assert [row["probability"] for row in account["calibration"]] == pytest.approx(predicted)


def test_operating_points_match_scikit_learn(account, labelled):
    assert [point["is_deployed"] for point in account["operating_points"]] == [False, True, False]
    answered = labelled[labelled.prediction != "abstain"]
    for point in account["operating_points"]:
        classes = np.where(answered.p_melanoma >= point["threshold"], "melanoma", "benign")
        expected = compute_expected_figures(answered.assign(prediction=classes))
        for name in ("sensitivity", "specificity", "ppv", "npv"):
            assert point[name]["value"] == pytest.approx(expected[name])


def test_diagnosis_fractions_include_abstentions_and_excluded_diagnoses(account, inputs):
    table = inputs["predictions"]
    expected = (table.prediction == "benign").groupby(table.diagnosis).mean()
    fractions = {
        name: row["predicted_negative"]["value"] for name, row in account["by_diagnosis"].items()
    }
    assert fractions == pytest.approx(expected.to_dict())
    assert account["excluded"]["predicted_negative"]["value"] == pytest.approx(expected["bcc"])


def test_build_account_rejects_misaligned_groups_and_unknown_classes(inputs):
    with pytest.raises(InputError, match="index of groups"):
        build_account(**inputs | {"groups": inputs["groups"][::-1]})
    with pytest.raises(InputError, match="'prediction' holds 'nevus'"):
        build_account(**inputs | {"predictions": inputs["predictions"].assign(prediction="nevus")})
