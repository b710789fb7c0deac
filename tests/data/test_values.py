import pandas as pd
import pytest

from fairderm.data.groups import assign_groups
from fairderm.data.patients import parse_ages, parse_skin_types
from fairderm.data.values import count_missing_values, mask_missing, normalize_codes, parse_column
from fairderm.errors import InputError


def list_values(series):
    return [None if pd.isna(value) else value for value in series]


def parse_cells(parser, cells, header="x"):
    return list_values(parser(pd.DataFrame({header: cells}), header))


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["Private", "None", "N/A", "NOT_STATED"], ["Private", "None", None, None]),
        (["1", "2", "None", "-1"], ["1", "2", None, None]),
        (["yes", "no", "declined"], ["yes", "no", None]),
        ([0, 1, -1], [0, 1, None]),
        ([1, -1], [1, -1]),
    ],
)
def test_mask_missing_depends_on_column_content(cells, expected):
    assert list_values(mask_missing(pd.Series(cells))) == expected


def test_normalize_codes_removes_spreadsheet_number_formats():
    cells = pd.Series(["1,001", "1\u00a0001", "1.001E+03", "1e5", "007", None])
    assert list_values(normalize_codes(cells)) == ["1001"] * 3 + ["1e5", "007", None]


def test_count_missing_values_counts_each_spelling():
    cells = pd.Series(["a", "NA", None, "unknown", "NA"])
    assert count_missing_values(cells, mask_missing(cells)) == {"NA": 2, "(blank)": 1, "unknown": 1}


def test_parse_ages_reads_bounds_and_reports_placeholders(caplog):
    cells = ["45", "90+", ">89", "≥ 90", "85 or older", "<1", "30 years", "k.A.", "AGE_UNKNOWN"]
    assert parse_cells(parse_ages, cells) == [45, 90, 90, 90, 85, 0, 30, None, None]
    assert "'AGE_UNKNOWN' 1, 'k.A.' 1" in caplog.text


@pytest.mark.parametrize(
    "cells", [["adult", "child"], ["4", "one", "two", "three", "five"], ["4", "40-49"]]
)
def test_parse_ages_rejects_text_that_is_no_placeholder(cells):
    with pytest.raises(InputError, match="not a valid number"):
        parse_cells(parse_ages, cells)


def test_parse_column_keeps_none_in_free_text_only():
    assert parse_cells(parse_column, ["None", "None", "Public"]) == ["None", "None", "Public"]
    assert parse_cells(parse_column, ["None", "None", "3"]) == [None, None, 3]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["FST1", "Type VI", "NONE_SELECTED", "-1", "3.0"], [1, 6, None, None, 3]),
        (["0", "1", "6"], [None, 1, 6]),
        (["1.2E+01", "34", "56.0", "V/VI", None], ["I-II", "III-IV", "V-VI", "V-VI", None]),
    ],
)
def test_parse_skin_types_reads_types_and_bands(cells, expected):
    assert parse_cells(parse_skin_types, cells) == expected


@pytest.mark.parametrize(
    ("header", "cells", "message"),
    [
        ("x", ["0", "3", "5"], "holds 0"),
        ("skin_tone_class", ["2", "5"], "named after a scale"),
        ("x", ["2", "II-III"], "'II-III'"),
        ("x", ["2", "VII"], "'VII'"),
        ("x", ["light", "dark"], "--skin-tone-column none"),
    ],
)
def test_parse_skin_types_rejects_other_scales(header, cells, message):
    with pytest.raises(InputError, match=message):
        parse_cells(parse_skin_types, cells, header)


@pytest.mark.parametrize(
    ("cells", "options", "expected"),
    [
        (["None", "Public", "unknown"], {}, ["None", "Public", None]),
        (["F", "male", "None"], {}, ["female", "male", None]),
        (
            ["39", "40", "90+", "withheld", "-1"],
            {"cut": [65, 40]},
            ["under 40", "40 to under 65", "65 and over", None, None],
        ),
        (["I-II", "V-VI", None], {"cut": 4}, ["I-II", "V-VI", None]),
        (["3", "IV"], {"skin_types": True}, ["light (1-3)", "dark (4-6)"]),
        (["12", "34", "56"], {"skin_types": True}, ["I-II", "III-IV", "V-VI"]),
    ],
)
def test_assign_groups_names_each_group(cells, options, expected):
    assert list_values(assign_groups(pd.Series(cells, name="x"), **options)) == expected
