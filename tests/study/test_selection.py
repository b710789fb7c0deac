import pandas as pd
import pytest

from fairderm.errors import InputError
from fairderm.evaluation.results import PREDICTIONS_FILE, Evaluation
from fairderm.study.records import Record
from fairderm.study.selection import select_models
from fairderm.study.study import Study

DEFAULT_ROW = {"run": 1, "bias": 0.0, "auc": 0.5, "f1": 0.5, "eopp1": 0.5, "predictions": "ab"}
DEFAULT_ROW["half_width"] = 0.04


def write_evaluation(directory, row):
    """Store `row` as validation scores, and one minus each score as the test scores."""
    val_scores = {name: row[name] for name in ("f1", "eopp1")}
    val_scores |= {"auc": row.get("unweighted_auc", row["auc"]), "auc_weighted": row["auc"]}
    test_scores = {name: value and 1 - value for name, value in val_scores.items()}
    scores, audits = [], []
    for set_name, values in (("val", val_scores), ("test", test_scores)):
        aucs = {name: values[name] for name in ("auc", "auc_weighted")}
        scores.append({"set": set_name, "view": "plain"} | aucs)
        audit = {name: {"value": values[name]} for name in ("f1", "eopp1")}
        if (gap := values["eopp1"]) is None:
            audit["eopp1"] |= {"low": None, "high": None}
        else:
            audit["eopp1"] |= {"low": gap - row["half_width"], "high": gap + row["half_width"]}
        audits.append({"set": set_name, "view": "plain", "attribute": "sex"} | audit)
    Evaluation(scores, audits, views={"plain": {}}).save(directory)
    columns = {"prediction": [*row["predictions"], *"ab"], "set": ["val"] * 2 + ["test"] * 2}
    pd.DataFrame(columns | {"view": "plain"}).to_parquet(directory / PREDICTIONS_FILE)


@pytest.fixture
def select_run(tmp_path, new_study):
    """Return the method and run number that are selected among `rows`, or None."""

    def select_from_rows(rows, branch, **overrides):
        study, records = Study(new_study(tmp_path, **overrides)), []
        for index, row in enumerate(rows):
            row, key = DEFAULT_ROW | row, str(index)
            write_evaluation(tmp_path / key, row)
            identity = (branch, "task", row["method"], key, row["run"], row["bias"], "sex")
            records.append(Record(*identity, evaluation=key))
        study.write_index("evaluate", records if branch == "trap" else [])
        study.write_index("fair-evaluate", [] if branch == "trap" else records)
        selection = select_models(study)["fairderm-task"]
        return selection and (selection.record.method, selection.record.run)

    return select_from_rows


def test_selects_first_run_of_best_mean_auc_at_lowest_bias(select_run):
    rows = [
        {"method": "erm", "auc": 0.9},
        {"method": "erm", "run": 2, "auc": 0.6},
        {"method": "rsc", "run": 2, "auc": 0.85},
        {"method": "rsc", "auc": 0.75},
        {"method": "erm", "bias": 1.0, "auc": 0.99},
    ]
    assert select_run(rows, "trap") == ("rsc", 1)


@pytest.mark.parametrize(("criterion", "expected"), [("weighted", "rsc"), ("plain", "erm")])
def test_criterion_determines_selection_metric(select_run, criterion, expected):
    rows = [{"method": "erm", "auc": 0.6, "unweighted_auc": 0.9}, {"method": "rsc", "auc": 0.7}]
    assert select_run(rows, "trap", train={"criterion": criterion}) == (expected, 1)


@pytest.mark.parametrize("branch", ["trap", "fairness"])
@pytest.mark.parametrize("eligible_rows", [[], [{"method": "erm"}]])
def test_excludes_oracles_controls_and_single_class_models(select_run, branch, eligible_rows):
    perfect_scores = {"auc": 1.0, "f1": 1.0, "eopp1": 0.0}
    rows = [
        perfect_scores | {"method": "groupdro-oracle"},
        perfect_scores | {"method": "advrev", "predictions": "aa"},
        perfect_scores | {"method": "obd"},
        perfect_scores | {"method": "random"},
    ]
    assert select_run(rows + eligible_rows, branch) == (("erm", 1) if eligible_rows else None)


def test_selects_smallest_gap_within_f1_budget(select_run):
    rows = [
        {"method": "erm", "f1": 0.80, "eopp1": 0.3},
        {"method": "fairprune", "f1": 0.79, "eopp1": 0.1},
        {"method": "advrev", "f1": 0.70, "eopp1": 0.01},
        {"method": "advconf", "f1": 0.80, "eopp1": None},
    ]
    assert select_run(rows, "fairness", prune={"f1_budget": 0.02}) == ("fairprune", 1)


@pytest.mark.parametrize(("best_f1", "expected"), [(0.80, "erm"), (0.81, "domainindep")])
def test_selects_best_f1_if_gap_reduction_is_within_noise(select_run, best_f1, expected):
    rows = [
        {"method": "adjusted", "f1": 0.79, "eopp1": 0.1, "half_width": 0.2},
        {"method": "domainindep", "f1": best_f1, "eopp1": 0.3},
        {"method": "erm", "f1": 0.80, "eopp1": 0.2, "half_width": 0.2},
    ]
    assert select_run(rows, "fairness") == (expected, 1)


def test_mean_gap_ignores_single_class_runs(select_run):
    rows = [
        {"method": "erm", "eopp1": 0.2},
        {"method": "advrev", "eopp1": 0.0, "predictions": "bb"},
        {"method": "advrev", "run": 2, "eopp1": 0.3},
    ]
    assert select_run(rows, "fairness") == ("erm", 1)


def test_rejects_noisecrop_without_segmenter(select_run):
    with pytest.raises(InputError, match=r"registry\.noisecrop.* segmenter"):
        select_run([{"method": "erm"}], "trap", registry={"noisecrop": True})
