import json
import logging
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import typer
from typer.testing import CliRunner

from fairderm.cli.audit import audit_predictions as command
from fairderm.cli.repeated_options import StrictCommand
from fairderm.errors import InputError
from fairderm.metrics.audit import audit
from fairderm.metrics.fairness import GAPS
from fairderm.storage import to_jsonable


@pytest.fixture
def table():
    rng = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "label": np.resize([0, 1, 0], 120),
            "prediction": rng.integers(2, size=120),
            "group": np.resize(["female", "male"], 120),
            "lesion_id": np.arange(120) % 30,
        }
    )


@pytest.fixture
def run_audit(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("fairderm"), "propagate", True)
    app = typer.Typer()
    app.command(cls=StrictCommand)(command)

    def invoke_command(table, *options, **csv_options):
        table.to_csv(tmp_path / "in.csv", **{"index": False} | csv_options)
        arguments = [str(tmp_path / "in.csv"), "--json", *options]
        result = CliRunner().invoke(app, arguments, catch_exceptions=False)
        invoke_command.stderr = result.stderr + caplog.text
        return json.loads(result.stdout)

    return invoke_command


def test_audit_command_resamples_lesion_clusters(run_audit, table):
    expected = audit(
        labels=table.label,
        predictions=table.prediction,
        groups=table.group,
        clusters=table.lesion_id,
    ).to_dict()
    expected = to_jsonable(expected)
    assert run_audit(table) == expected
    assert run_audit(table.rename(columns={"lesion_id": "case"}), "--lesion", "case") == expected
    assert run_audit(table.drop(columns="lesion_id"))["eopp1"] != expected["eopp1"]


def test_audit_command_accepts_spreadsheet_export(run_audit, table):
    exported = table.astype({"label": bool, "prediction": float}).rename(columns=str.title)
    exported.loc[0, "Group"] = " Female "
    csv_options = {"sep": ";", "decimal": ",", "encoding": "utf-8-sig", "lineterminator": "\r\n"}
    assert run_audit(exported, index=True, **csv_options) == run_audit(table)


@pytest.mark.parametrize(
    ("values", "options", "expected"),
    [
        (["f", "m", "m", "", "unknown", "-1"], [], {"f": 20, "m": 40}),
        (
            ["54,5", "55", "70", "", "NA", "-1"],
            ["--cut", "55"],
            {"under 55": 20, "55 and over": 40},
        ),
        (
            ["3", "IV", "6.0", "", "?", "-1"],
            ["--skin-types"],
            {"light (1-3)": 20, "dark (4-6)": 40},
        ),
    ],
)
def test_unknown_group_values_are_counted_and_excluded(run_audit, table, values, options, expected):
    result = run_audit(table.assign(group=np.resize(values, 120)), *options)
    assert {name: group["images"] for name, group in result["by_group"].items()} == expected
    assert result["without_group"] == 60


def test_sex_spellings_are_normalized(run_audit, table):
    assert run_audit(table.assign(group=np.resize(["F", "m", "Female", "MALE"], 120))) == run_audit(
        table
    )


def test_audit_command_is_invariant_to_row_order_and_group_names(run_audit, table):
    shuffled = table.replace({"group": {"female": "z", "male": "a"}}).sample(frac=1, random_state=0)
    first, second = run_audit(table), run_audit(shuffled)
    for name in ("eopp0", "eopp1", "eodd", "f1", "p_overall"):
        assert second[name] == pytest.approx(first[name])


def test_single_predicted_class_is_flagged(run_audit, table):
    result = run_audit(table.assign(prediction=0))
    assert (result["one_class"], result["eopp1"]["value"]) == (1, 0)
    assert "say nothing about fairness" in result["verdict"]


def test_class_in_one_group_is_counted_and_excluded_from_gap(run_audit, table):
    rare_row = table.iloc[:1].assign(label=2, prediction=2, lesion_id=99)
    result = run_audit(pd.concat([table, rare_row]))
    assert result["undefined_classes"] == 1
    assert result["recall_by_class"]["2"] == {"female": 1, "male": None}
    assert result["eopp1"]["value"] == pytest.approx(run_audit(table)["eopp1"]["value"])


def test_single_label_class_gives_null_eodd_and_warning(run_audit, table):
    result = run_audit(table.assign(label=1))
    recall = table.groupby("group").prediction.mean()
    assert result["eopp1"]["value"] == pytest.approx(abs(recall["female"] - recall["male"]))
    assert result["eodd"]["value"] is None
    assert "every image is of the class '1'" in run_audit.stderr


def test_undefined_gap_is_null(run_audit, table):
    result = run_audit(table.assign(group=table.label))
    assert result["eopp1"]["value"] is None
    assert result["undefined_classes"] == 2


@pytest.mark.parametrize(
    ("name", "values", "options", "message"),
    [
        ("prediction", [0, 0.73], [], "row 3: '0.73'.*probability"),
        ("prediction", ["benign", "melanoma"], [], "same names"),
        ("prediction", ["0"] * 119 + ["melanoma"], [], "row 121.*same names"),
        ("prediction", ["0", "1", ""], [], "row 4: 'prediction' is empty"),
        ("group", ["f", "unknown"], [], "at least two groups"),
        ("group", [""], ["--cut", "55"], "no known group"),
        ("group", range(120), [], "--cut"),
        ("group", ["1", "7"], ["--skin-types"], "row 3: '7'"),
        ("group", ["50", "6o"], ["--cut", "55"], r"in\.csv, row 3: '6o'"),
        ("group", ["f", "m"], ["--lesion", "case"], "no column 'case'"),
    ],
)
def test_audit_command_rejects_invalid_input(run_audit, table, name, values, options, message):
    with pytest.raises(InputError, match=message):
        run_audit(table.assign(**{name: np.resize(values, 120)}), *options)


@pytest.fixture
def binary_table():
    """The sensitivity is 0.9 in group x and 0.5 in y. The specificity is 0.9 in both."""
    return pd.DataFrame(
        {"group": group, "label": label, "prediction": int(index < count), "site": "ab"[index % 2]}
        for group, label, count in [("x", 1, 90), ("y", 1, 50), ("x", 0, 10), ("y", 0, 10)]
        for index in range(100)
    )


def test_binary_gaps_are_directed_and_of_the_positive_class(run_audit, binary_table):
    result = run_audit(binary_table)
    assert [result["tpr_gap"], result["fpr_gap"]] == pytest.approx([0.4, 0])
    assert [result[name]["value"] for name in GAPS] == pytest.approx([0.2, 0.2, 0.4])
    assert result["gaps"]["sensitivity"]["lower_group"] == result["worst_group"] == "y"
    assert result["outcome"] == "gap"
    assert "Sensitivity is lower in “y” (50.0%) than in “x” (90.0%)" in result["verdict"]
    swapped = run_audit(binary_table, "--positive", "0")
    assert [swapped["tpr_gap"], swapped["fpr_gap"]] == pytest.approx([0, 0.4])


def test_several_groups_are_audited_with_their_intersection(run_audit, binary_table):
    table = binary_table.assign(
        age=np.resize([30, 40, 64, 65, 80], 400), site=np.resize([0, 1], 400)
    )
    options = ["--group", "site", "--group", "age", "--cut", "65", "--cut", "40"]
    audits = run_audit(table, *options)["audits"]
    assert list(audits) == ["site", "age", "site & age"]
    assert list(audits["site"]["by_group"]) == ["0", "1"]
    sizes = {name: group["images"] for name, group in audits["age"]["by_group"].items()}
    assert sizes == {"under 40": 80, "40 to under 65": 160, "65 and over": 160}
    assert audits["site & age"]["by_group"]["0 & under 40"]["images"] == 40


def test_cut_and_skin_types_apply_to_their_own_columns(run_audit, table):
    table = table.assign(age=np.resize([30, 70], 120), tone=np.resize([1, 3, 5], 120))
    options = ["--group", "age", "--group", "tone", "--cut", "55", "--skin-types"]
    audits = run_audit(table, *options)["audits"]
    assert set(audits["tone"]["by_group"]) == {"light (1-3)", "dark (4-6)"}
    assert set(audits["age"]["by_group"]) == {"under 55", "55 and over"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--label", "label", "--label", "prediction"], "--label is set 2 times"),
        (["--score", "p", "--threshold=0.2", "--threshold", "0.4"], "--threshold is set 2 times"),
        (["--score", "p", "--threshold", "0.2", "--sensitivity", "0.9"], "only one"),
        (["--score", "p", "--sensitivity", "90"], "--sensitivity is 90"),
        (["--threshold", "0.2"], "need scores"),
        (["--positive", "mel"], "--positive is 'mel'"),
        (["--group", "group", "--group", "lesion_id", "--cut", "99"], "divides none"),
    ],
)
def test_audit_command_rejects_invalid_options(run_audit, table, options, message):
    with pytest.raises(InputError, match=message):
        run_audit(table.assign(p=0.3), *options)


def test_score_option_needs_no_prediction_column(run_audit, table):
    table = table.drop(columns="prediction").assign(p=np.random.default_rng(1).random(120))
    assert run_audit(table, "--score", "p")["threshold"] == 0.5
    result = run_audit(table, "--score", "p", "--sensitivity", "0.9")
    assert result["overall"]["sensitivity"]["value"] == 0.9
    assert result == run_audit(table, "--score", "p", "--threshold", repr(result["threshold"]))


def test_excluded_diagnoses_without_labels_are_tabulated(run_audit, table):
    table["diagnosis"] = table["label"].map({0: "nevus", 1: "melanoma"})
    excluded = table[:10].assign(label=None, diagnosis="bcc", prediction=[0] * 3 + ["abstain"] * 7)
    result = run_audit(pd.concat([table, excluded]))
    assert result["by_diagnosis"]["bcc"]["predicted_negative"]["value"] == 0.3
    assert result["by_group"] == run_audit(table)["by_group"]


def test_patient_column_named_mrn_is_detected(run_audit, table):
    assert run_audit(table.rename(columns={"lesion_id": "MRN"})) == run_audit(table)


def test_lesion_ids_count_within_their_patient(run_audit, binary_table):
    table = binary_table.assign(patient_id=np.arange(400) // 2, lesion=np.resize([1, 2], 400))
    assert run_audit(table)["p_overall"] < 0.01
    assert "200 clusters" in run_audit.stderr


def test_label_column_named_lesion_is_not_an_id(run_audit, binary_table):
    result = run_audit(binary_table.rename(columns={"label": "lesion"}), "--label", "lesion")
    assert result["p_overall"] < 0.01


def test_repeated_rows_of_an_image_count_once(run_audit, binary_table):
    table = binary_table.assign(image=[f"{index}.jpg" for index in range(400)])
    assert run_audit(pd.concat([table] * 10)) == run_audit(table)


def test_group_named_none_is_kept_and_missing_values_are_listed(run_audit, binary_table):
    table = binary_table.replace({"group": {"x": "Private", "y": "None"}})
    table.loc[:2, "group"] = "unknown"
    result = run_audit(table)
    assert (result["worst_group"], result["outcome"], result["without_group"]) == ("None", "gap", 3)
    assert "'unknown' 3" in run_audit.stderr


def test_encoding_option_decodes_group_names(run_audit, binary_table):
    table = binary_table.replace({"group": {"x": "Łódź", "y": "Białystok"}})
    result = run_audit(table, "--encoding", "cp1250", encoding="cp1250")
    assert set(result["by_group"]) == {"Łódź", "Białystok"}


@pytest.mark.slow
def test_audit_command_prints_warnings_without_importing_torch(table, tmp_path):
    table.loc[4, "group"] = "femael"
    table.assign(prediction=0).to_csv(tmp_path / "in.csv")
    script = "import sys; sys.modules['torch'] = None; from fairderm.cli.app import main; main()"
    result = subprocess.run(
        [sys.executable, "-c", script, "audit", tmp_path / "in.csv"],
        capture_output=True,
        text=True,
        check=True,
    )
    assert "Warning: the model predicts one class" in result.stderr
    assert "row 3: column 'label' holds '1', which is never predicted" in result.stderr
    assert "row 6: fewer than 10 images are in 'femael'" in result.stderr
    assert "Eopp1" in result.stdout
