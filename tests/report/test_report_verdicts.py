"""The verdicts on simulated studies, with and without the effect that they test."""

import numpy as np
import pandas as pd
import pytest

from fairderm.evaluation.results import Evaluation
from fairderm.metrics.confounding import assess_confounders
from fairderm.metrics.group_audit import compute_audit
from fairderm.report.fairness import FairnessResults
from fairderm.report.fairness_verdict import build_fairness_finding
from fairderm.report.results import ScoredRun, SelectedModel
from fairderm.report.shortcuts import TrapResults
from fairderm.report.verdicts import build_reliance_finding, build_shortcut_finding
from fairderm.storage import to_jsonable

STUDY_COUNT, MAX_ERROR_COUNT = 200, 14
MODEL = SelectedModel("fairderm-task", "erm", page="model.html")


def simulate_confounding(seed, agreement, reliance, count=1500):
    rng = np.random.default_rng(seed)
    is_positive = rng.random(count) < 0.3
    clinic = is_positive == (rng.random(count) < agreement)
    scores = 1.8 * is_positive + reliance * clinic + rng.normal(size=count)
    confounders = pd.DataFrame({"clinic": np.where(clinic, "north", "south")})
    return to_jsonable(assess_confounders(is_positive, scores, np.arange(count), confounders))


def simulate_fairness_answer(seed, gap, count=800):
    rng = np.random.default_rng(seed)
    is_older = rng.random(count) < 0.5
    labels = rng.random(count) < np.where(is_older, 0.4, 0.15)
    is_error = rng.random(count) < 0.1 + gap * (labels & is_older)
    table = pd.DataFrame({"label": labels, "prediction": labels ^ is_error}).astype(str)
    groups = pd.Series(np.where(is_older, "older", "younger"))
    audit = compute_audit(table.assign(cluster=table.index), groups, positive="True", draws=19)
    entry = to_jsonable(audit.to_dict()) | {"set": "test", "attribute": "age"}
    run = ScoredRun("task", "erm", 1, "runs/x", Evaluation(audits=[entry]))
    metadata = {"classes": ["False", "True"], "data": "main", "attribute": "age"}
    finding = build_fairness_finding(FairnessResults("task", metadata, [run]))
    return " ".join([finding.answer, *finding.details])


@pytest.mark.parametrize(
    ("agreement", "reliance", "expected"), [(0.5, 0, "No"), (0.75, 1, "Yes, on clinic")]
)
def test_reliance_finding_follows_registered_model(agreement, reliance, expected):
    finding = build_reliance_finding(MODEL, simulate_confounding(0, agreement, reliance))
    assert finding.answer.startswith(expected) and finding.link == "model.html"


@pytest.mark.parametrize("agreement", [0.98, 1.0])
def test_determined_label_gives_cannot_tell_with_confounder_auc(factory, agreement):
    confounding = simulate_confounding(0, agreement, reliance=0)
    trap = TrapResults([factory.build_trap_run("erm", bias, 1, 0.95) for bias in (0.0, 1.0)])
    for finding in (
        build_reliance_finding(MODEL, confounding),
        build_shortcut_finding(trap, [], confounding),
    ):
        assert finding.answer.startswith("Cannot tell: the confounders almost determine")
        assert f"AUC of {confounding['confounder_auc']:.3f}" in " ".join(finding.details)


def test_trap_finding_does_not_describe_registered_model(factory):
    runs = [factory.build_trap_run("erm", bias, 1, 0.9 - bias / 3) for bias in (0.0, 1.0)]
    finding = build_shortcut_finding(TrapResults(runs), [])
    assert finding.question.startswith("Can training learn") and finding.answer.startswith("Yes")
    assert "not what the registered model relies on" in " ".join(finding.details)


def test_worst_group_is_ranked_by_rate_despite_prevalence():
    text = simulate_fairness_answer(0, gap=0.3)
    assert text.startswith("Yes") and "for “older”, against" in text.partition("Specificity")[0]


@pytest.mark.slow
@pytest.mark.parametrize(("reliance", "wrong_answer"), [(0, "Yes"), (0.6, "No")])
def test_reliance_finding_error_rate(reliance, wrong_answer):
    results = (simulate_confounding(seed, 0.7, reliance, 600) for seed in range(STUDY_COUNT))
    answers = [build_reliance_finding(MODEL, result).answer for result in results]
    print(pd.Series(answers).str[:3].value_counts().to_dict())
    assert sum(answer.startswith(wrong_answer) for answer in answers) <= MAX_ERROR_COUNT


@pytest.mark.slow
@pytest.mark.parametrize(("gap", "wrong_answer"), [(0, "Yes"), (0.12, "No")])
def test_fairness_finding_error_rate(gap, wrong_answer):
    answers = [simulate_fairness_answer(seed, gap) for seed in range(STUDY_COUNT)]
    print(pd.Series(answers).str[:3].value_counts().to_dict())
    assert sum(answer.startswith(wrong_answer) for answer in answers) <= MAX_ERROR_COUNT
