import json

import numpy as np
import pandas as pd
import pytest
import typer
from typer.testing import CliRunner

from fairderm.cli.split import split_table_rows
from fairderm.errors import InputError

ARTIFACTS = ["dark_corner", "hair", "gel_border", "gel_bubble", "ruler", "ink", "patches"]
# Table 1 of Bissoto et al. (2022): training, then test.
TABLE_1 = {
    0: [
        [0.119, -0.104, 0.003, 0.055, 0.142, 0.023, -0.138],
        [0.135, -0.112, 0.024, 0.047, 0.162, 0.030, -0.149],
    ],
    0.5: [
        [0.233, -0.185, 0.083, 0.052, 0.246, 0.048, -0.110],
        [-0.129, 0.083, -0.156, 0.038, -0.074, -0.025, -0.217],
    ],
    1: [
        [0.360, -0.282, 0.178, 0.056, 0.352, 0.096, -0.062],
        [-0.438, 0.296, -0.350, 0.049, -0.335, -0.113, -0.319],
    ],
}


@pytest.fixture
def table():
    rng = np.random.default_rng(0)
    label = (np.arange(200) % 4 == 0).astype(int)
    return pd.DataFrame(
        {
            "image": [f"{index:03}" for index in range(200)],
            "label": label,
            "ruler": (0.7 * rng.random(200) + 0.2 * label).round(3),
            "clinic": rng.choice(["north", "south"], 200),
            "lesion_id": [f"L{index % 60}" if index < 120 else None for index in range(200)],
        }
    )


@pytest.fixture
def run_split(tmp_path):
    app = typer.Typer()
    app.command()(split_table_rows)

    def invoke_command(table, *options, **csv_options):
        path, output_path = tmp_path / "in.csv", tmp_path / "out.csv"
        table.to_csv(path, **{"index": False} | csv_options)
        arguments = [
            path,
            "--out",
            output_path,
            "--bias",
            0.5,
            *(() if "--attributes" in options else ("--attributes", "ruler,clinic")),
            "--json",
        ]
        result = CliRunner().invoke(app, [*map(str, arguments), *options], catch_exceptions=False)
        return pd.read_csv(output_path, dtype={"image": str}), json.loads(result.stdout)

    return invoke_command


def test_split_command_preserves_rows_and_summarizes_them(run_split, table):
    output, summary = run_split(table)
    assert output.drop(columns="split").to_csv() == table.to_csv()
    test = output[output.split == "test"]
    assert summary["sets"]["test"]["images"] == len(test)
    expected = test.label.corr(test.ruler, method="spearman")
    assert summary["correlations"]["test"]["ruler"] == pytest.approx(expected)


def test_split_command_groups_by_lesion_and_ignores_blank_ids(run_split, table):
    output, _ = run_split(table)
    assert output.groupby("lesion_id").split.nunique().max() == 1
    assert output[output.lesion_id.isna()].split.nunique() == 3


def test_split_command_merges_clusters_across_id_columns_and_duplicate_images(run_split, table):
    table["person"] = [f"P{index // 2}" for index in range(200)]
    table.loc[160:, "image"] = table.image[120:160].to_numpy() + ".png"
    output, _ = run_split(table, "--group", "lesion_id, person")
    for ids in (output.lesion_id, output.person, output.image.str[:3]):
        assert output.groupby(ids).split.nunique().max() == 1


@pytest.mark.parametrize("dropped_columns", [[], ["image"], ["image", "lesion_id"]])
def test_split_command_is_invariant_to_row_order_and_lesion_ids(run_split, table, dropped_columns):
    shuffled = table.assign(lesion_id=table.lesion_id.str[::-1]).sample(frac=1, random_state=0)
    table["ruler"] += np.arange(200) * 1e-6
    shuffled["ruler"] = table.ruler
    expected = run_split(table.drop(columns=dropped_columns))[0].split[shuffled.index]
    assert run_split(shuffled.drop(columns=dropped_columns))[0].split.tolist() == expected.tolist()


def test_split_command_accepts_spreadsheet_export_with_text_labels(run_split, table):
    exported = table.assign(
        label=table.label.map({0: " Benign", 1: "melanoma "}), clinic=table.clinic.str.title()
    ).rename(columns={"label": "Label", "lesion_id": "Lesion ID"})
    csv_options = {"sep": ";", "decimal": ",", "encoding": "utf-8-sig", "lineterminator": "\r\n"}
    assert run_split(exported, index=True, **csv_options)[0].split.equals(run_split(table)[0].split)


def test_positive_option_binarizes_multiclass_labels(run_split, table):
    multiclass = table.assign(label=np.resize(["mel", "nv", "bkl", "nv"], 200))
    assert run_split(multiclass, "--positive", "MEL")[1] == run_split(table)[1]


def test_split_command_groups_by_mrn_with_lesions_numbered_within_patient(run_split, table):
    table = table.assign(MRN=np.arange(200) // 4, lesion_id=np.arange(200) % 2 + 1)
    output, summary = run_split(table)
    assert output.groupby("MRN").split.nunique().max() == 1
    assert sum(counts["groups"] for counts in summary["sets"].values()) == 50


def test_split_command_never_groups_by_label(run_split, table):
    renamed = table.rename(columns={"label": "lesion"})
    assert run_split(renamed, "--label", "lesion")[1] == run_split(table)[1]


def test_split_command_counts_repeated_rows_once(run_split, table):
    output, summary = run_split(pd.concat([table] * 3))
    expected_output, expected_summary = run_split(table)
    assert summary == expected_summary
    assert output.split.tolist() == expected_output.split.tolist() * 3


def test_split_command_reads_one_hot_labels(run_split, table):
    one_hot = table.assign(MEL=table.label, NV=1 - table.label).drop(columns="label")
    assert run_split(one_hot, "--positive", "mel")[1] == run_split(table)[1]


def test_split_command_applies_encoding(run_split, table):
    output, _ = run_split(table.assign(city="Łódź"), "--encoding", "cp1250", encoding="cp1250")
    assert set(output.city) == {"Łódź"}


def test_split_command_rejects_overwriting_input(run_split, table, tmp_path):
    with pytest.raises(InputError, match="overwrite an input"):
        run_split(table, "--out", str(tmp_path / "in.csv"))


def test_split_command_escapes_formulas(run_split, table):
    assert run_split(table.assign(remark="=1+1"))[0].remark[0] == "'=1+1"


@pytest.mark.parametrize(
    ("name", "value", "options", "message"),
    [
        ("label", None, [], "row 7: 'label' is empty"),
        ("label", "unknown", ["--positive", "1"], "row 7: 'label' is 'unknown'"),
        ("label", "2", [], "--positive"),
        ("label", "1", ["--positive", "mel"], "but not 'mel'"),
        ("ruler", "0.5x", [], "row 7: '0.5x'"),
        ("ruler", "0.5", ["--attributes", "rulr"], "Did you mean 'ruler'"),
        ("ruler", "0.5", ["--group", "clinic"], "too few"),
    ],
)
def test_split_command_rejects_invalid_input(run_split, table, name, value, options, message):
    table = table.astype(object)
    table.loc[5, name] = value
    with pytest.raises(InputError, match=message):
        run_split(table, *options)


@pytest.mark.slow
@pytest.mark.parametrize("bias", TABLE_1)
def test_isic_correlations_match_published_table(run_split, real_data, bias):
    table = pd.read_csv(real_data / "published/isic_inferred_wocarcinoma.csv", index_col=0)
    metadata = pd.read_csv(real_data / "tables/ISIC_2019_Training_Metadata.csv")
    lesions = metadata.set_index(metadata.image.str[:12]).lesion_id
    table["lesion_id"] = table.image.str[:12].map(lesions)
    output, _ = run_split(table, "--bias", str(bias), "--attributes", ",".join(ARTIFACTS))
    assert output.groupby("lesion_id").split.nunique().max() == 1
    for part, expected in zip(("train", "test"), TABLE_1[bias], strict=True):
        rows = output[output.split == part]
        actual = rows[ARTIFACTS].corrwith(rows.label, method="spearman")
        assert np.abs(actual - expected).max() < 0.12
