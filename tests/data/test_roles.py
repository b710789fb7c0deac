import numpy as np
import pandas as pd
import pytest

from fairderm.data.roles import build_clusters, find_repeated_rows, find_role_column


def count_clusters(table, **options):
    return len(set(build_clusters(pd.DataFrame(table), **options)))


@pytest.mark.parametrize("header", ["MRN", "Patient ID", "subject_id", "Medical Record Number"])
def test_build_clusters_detects_patient_headers(header):
    assert count_clusters({header: ["a", "A", "b", "None", "None"]}) == 4


def test_find_role_column_prefers_explicit_name_and_accepts_none():
    table = pd.DataFrame(columns=["MRN", "Person"])
    assert find_role_column(table, "patient") == "MRN"
    assert find_role_column(table, "patient", "person") == "Person"
    assert find_role_column(table, "patient", "None") is None


@pytest.mark.parametrize(
    ("columns", "expected_count"),
    [(None, 3), (["lesion", "patient_id"], 3), (["lesion"], 6), ({"patient": None}, 2)],
)
def test_lesion_id_counts_within_its_patient(columns, expected_count):
    table = {"patient_id": list("aaabbbccc"), "lesion": list("121212121")}
    assert count_clusters(table, columns=columns) == expected_count


def test_unique_lesion_id_links_row_without_patient():
    assert count_clusters({"patient": ["a", None, "b"], "lesion": ["L1", "L1", "L2"]}) == 2


def test_image_numbers_within_patients_link_no_patients():
    assert count_clusters({"MRN": list("aabbcc"), "photo": list("121212")}) == 3


@pytest.mark.parametrize("columns", [None, ["lesion"], {"lesion": "lesion"}])
def test_excluded_column_is_never_an_id(columns):
    assert count_clusters({"Lesion": list("0101")}, columns=columns, exclude=["lesion"]) == 4


def test_id_column_with_few_values_is_reported(caplog):
    assert count_clusters({"lesion": ["1", "2"] * 40}) == 2
    assert "only 2 distinct values" in caplog.text


def test_rows_of_one_image_form_one_cluster_and_repeats_are_marked():
    table = pd.DataFrame({"file": ["a.jpg", "a", "a", None, None], "score": [1, 1, 2, 3, 3]})
    assert count_clusters(table) == 3
    np.testing.assert_array_equal(find_repeated_rows(table), [False, True, False, False, False])
    assert not find_repeated_rows(table[["score"]]).any()
