import csv

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fairderm.data import tables
from fairderm.data.clusters import link_clusters
from fairderm.data.columns import get_column
from fairderm.data.ids import normalize_image_ids
from fairderm.data.tables import read_table, write_csv
from fairderm.data.values import normalize_categories, normalize_groups, parse_column, parse_numbers
from fairderm.errors import InputError

CLEAN_CSV = "image,sex,clinic\n007,female,Zürich\n1e5,male,NA\nc,,São Paulo\n"
EXPECTED_ROWS = [["007", "female", "Zürich"], ["1e5", "male", "NA"], ["c", None, "São Paulo"]]
EXPORT_VARIANTS = {
    "clean": CLEAN_CSV,
    "semicolons, BOM, CRLF": "\ufeff" + CLEAN_CSV.replace(",", ";").replace("\n", "\r\n"),
    "CR line endings": CLEAN_CSV.replace("\n", "\r"),
    "tabs in UTF-16": CLEAN_CSV.replace(",", "\t").encode("utf-16"),
    "Windows-1252": CLEAN_CSV.encode("cp1252"),
    "spaces": CLEAN_CSV.replace(",", " , "),
    "empty rows": CLEAN_CSV.replace("\n", "\n,,\n\n"),
    "title": "Clinic export\nExported,2024\n\n" + CLEAN_CSV,
    "separator hint": "sep=;\n" + CLEAN_CSV.replace(",", ";"),
    "index": ",image,sex,clinic\n0,007,female,Zürich\n1,1e5,male,NA\n2,c,,São Paulo\n",
    "trailing separator": CLEAN_CSV.replace("\n", ",\n"),
    "totals": CLEAN_CSV + "Total,,\n",
    "totals beside an index": ",image,sex,clinic\n0,007,female,Zürich\n1,1e5,male,NA\n"
    "2,c,,São Paulo\n,Total:,2,\n",
    "units": CLEAN_CSV.replace("\n", "\n,(f/m),-\n", 1),
    "padded with NUL": CLEAN_CSV.replace(",", "\0\0,"),
    "decomposed accents": CLEAN_CSV.replace("ü", "u\u0308"),
}


def get_cells(table):
    return table.astype(object).where(table.notna(), None).to_numpy().tolist()


@pytest.mark.parametrize("variant", EXPORT_VARIANTS)
def test_read_table_normalizes_export_variants(write_files, variant):
    table = read_table(write_files({"t.csv": EXPORT_VARIANTS[variant]}) / "t.csv")
    assert list(table.columns) == ["image", "sex", "clinic"]
    assert get_cells(table) == EXPECTED_ROWS


@pytest.mark.parametrize("text", ["辨碘怖狸", "쥼잘물 걸좁", "№ 28 ℃ 👩‍🔬"])
def test_read_table_preserves_rare_utf_8_characters(write_files, text):
    table = read_table(write_files({"t.csv": "a,b\n" + f"1,{text}\n" * 3}) / "t.csv")
    assert table["b"].tolist() == [text] * 3


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Łódź", "windows-1250"),
        ("Łódź", "latin2"),
        ("Москва", "cp1251"),
        ("東京", "shift-jis"),
        ("Łódź", "utf-16-le"),
        ("Łódź", "utf-8-sig"),
    ],
)
def test_read_table_applies_encoding(write_files, caplog, text, encoding):
    path = write_files({"t.csv": f"a,b\n1,{text}\n".encode(encoding)}) / "t.csv"
    assert read_table(path, encoding)["b"].tolist() == [text]
    assert not caplog.text


def test_read_table_ignores_legacy_encoding_for_utf_8(write_files):
    path = write_files({"t.csv": CLEAN_CSV}) / "t.csv"
    assert get_cells(read_table(path, "windows-1250")) == EXPECTED_ROWS


def test_read_table_names_assumed_encoding_and_option(write_files, caplog):
    path = write_files({"t.csv": "a,b\n1,Łódź\n".encode("cp1250")}) / "t.csv"
    read_table(path)
    assert "Windows-1252. If '£ódŸ' is wrong, name the encoding with --encoding" in caplog.text
    path.write_bytes("a,b\n1,Piešťany\n".encode("cp1250"))
    with pytest.raises(InputError, match=r"Windows-1252\. Name its encoding with --encoding"):
        read_table(path)
    with pytest.raises(InputError, match="--encoding is 'polish'"):
        read_table(path, "polish")


def test_read_table_skips_notes_sheet_and_rejects_duplicate_sheets(tmp_path):
    frame, path = (
        pd.DataFrame(EXPECTED_ROWS, columns=["image", "sex", "clinic"]),
        tmp_path / "t.xlsx",
    )
    with pd.ExcelWriter(path) as workbook:
        pd.DataFrame({"Notes": ["Exported in May"]}).to_excel(
            workbook, sheet_name="Notes", index=False
        )
        frame.to_excel(workbook, sheet_name="North", index=False)
    assert get_cells(read_table(path)) == EXPECTED_ROWS
    with pd.ExcelWriter(path, mode="a") as workbook:
        frame.to_excel(workbook, sheet_name="South", index=False)
    with pytest.raises(InputError, match="sheets North, South have the same columns"):
        read_table(path)


def test_read_table_reads_workbook_with_row_numbers(tmp_path):
    frame = pd.DataFrame(EXPECTED_ROWS, columns=["image", "sex", "clinic"])
    frame.to_excel(tmp_path / "t.xlsx", startrow=2)
    table = read_table(tmp_path / "t.xlsx")
    assert get_cells(table) == EXPECTED_ROWS
    assert table.index.tolist() == [4, 5, 6]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", "", "is empty"),
        ("t.csv", "a,b\n", "no data rows"),
        ("t.csv", "a,b\n1,2\n1,2,3\n", "row 3: 3 cells; expected at most 2"),
        ("t.csv", "a,a\n1,2\n", "two columns named 'a'"),
        ("t.csv", 'a,b\n1,"2\n3,4\n', "row 2: unterminated quote"),
        ("t.csv", bytes(range(256)), "not a text table"),
        ("t.csv", "a,b\n1,2\n".encode("utf-16-le"), "not a text table"),
        ("t.xlsx", "a,b\n1,2\n", "not an Excel workbook"),
    ],
)
def test_read_table_rejects_malformed_file(write_files, name, content, message):
    with pytest.raises(InputError, match=message):
        read_table(write_files({name: content}) / name)


def test_read_table_rejects_oversized_file(tmp_path):
    with (tmp_path / "t.csv").open("wb") as file:
        file.truncate(tables.MAX_TABLE_BYTES + 1)
    with pytest.raises(InputError, match="limit for a table is 256 MB"):
        read_table(tmp_path / "t.csv")


def test_read_table_limits_uncompressed_workbook_size(tmp_path, monkeypatch):
    pd.DataFrame({"a": ["x"] * 500}).to_excel(tmp_path / "t.xlsx")
    monkeypatch.setattr(tables, "MAX_TABLE_BYTES", (tmp_path / "t.xlsx").stat().st_size)
    with pytest.raises(InputError, match="limit for a table"):
        read_table(tmp_path / "t.xlsx")


def test_get_column_normalizes_names_and_suggests_closest():
    table = pd.DataFrame({"Skin Tone": ["1"], "label": ["a"]})
    assert get_column(table, "skin_tone").name == "Skin Tone"
    with pytest.raises(InputError, match="Did you mean 'label'"):
        get_column(table, "lable")


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        (["0,5", "1,234", None], [0.5, 1.234, np.nan]),
        (["Yes", "no", "TRUE", "n/a"], [1, 0, 1, np.nan]),
        (["1e-3", "−2", "50%", "４"], [0.001, -2, 0.5, 4]),
    ],
)
def test_parse_numbers_accepts_locale_and_boolean_formats(texts, expected):
    np.testing.assert_array_equal(parse_numbers(pd.DataFrame({"x": texts}), "x"), expected)


@pytest.mark.parametrize("text", ["1,234", "1,000", "about 3", "inf", "1e999", "10²", "#DIV/0!"])
def test_parse_numbers_error_names_row_and_value(write_files, text):
    table = read_table(write_files({"t.csv": f"id;x\na;1\n\nb;{text}\n"}) / "t.csv")
    with pytest.raises(InputError, match=f"t.csv, row 4: '{text}'"):
        parse_numbers(table, "x")


@given(st.permutations(["Female", "female", " FEMALE", "1.0", "1", "007", "-1.0", "Unknown", " "]))
def test_normalize_groups_is_independent_of_row_order(texts):
    group_by_text = dict(zip(texts, normalize_groups(pd.Series(texts)).fillna("none"), strict=True))
    assert [group_by_text[text] for text in ("Female", " FEMALE", "1.0", "007")] == [
        "female",
        "female",
        "1",
        "007",
    ]
    assert {group_by_text[text] for text in ("-1.0", "Unknown", " ")} == {"none"}
    assert "-1" in set(normalize_categories(pd.Series(texts)))


@pytest.mark.parametrize(
    "spellings", [["névé", "Névé.", "ne\u0301ve\u0301"], ["f", "F.", "Ｆ"], ["fibroma", "ﬁbroma"]]
)
def test_normalize_categories_merges_unicode_forms_and_trailing_full_stop(spellings):
    assert normalize_categories(pd.Series(spellings)).nunique() == 1


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        (["Yes.", "no", "1", "not recorded"], [1, 0, 1, None]),
        (["0", "1", "-1"], [0, 1, None]),
        (["1", "-1", None], [1, -1, None]),
        (["-2", "-1", "0,5"], [-2, -1, 0.5]),
        (["007", "7", "12"], ["007", "7", "12"]),
        (["2024-03-10", "31.01.2024", "?"], ["2024-03-10", "31.01.2024", None]),
        (["yes", "no", "former"], ["yes", "no", "former"]),
    ],
)
def test_parse_column_infers_numeric_or_categorical_type(texts, expected):
    assert get_cells(parse_column(pd.DataFrame({"x": texts}), "x").to_frame()) == [
        [value] for value in expected
    ]


def test_normalize_image_ids_strips_suffixes():
    ids = pd.Series(["ISIC_1_downsampled", "ISIC_1.png", "ISIC_1_downsampled.JPG", "ISIC_1", "a.b"])
    assert normalize_image_ids(ids).tolist() == ["ISIC_1"] * 4 + ["a.b"]


def test_write_csv_escapes_formulas(tmp_path):
    write_csv(pd.DataFrame({"=a": ["=1+1", "-1", "@x"], "b": [-1.5, 2, 3]}), tmp_path / "t.csv")
    with (tmp_path / "t.csv").open() as file:
        assert list(csv.reader(file)) == [
            ["'=a", "b"],
            ["'=1+1", "-1.5"],
            ["-1", "2.0"],
            ["'@x", "3.0"],
        ]


CELL_TEXTS = st.text("ab1=+-@',;|\"é \n", min_size=1).map(str.strip).filter(bool)


@settings(deadline=None, derandomize=True)
@given(st.lists(st.lists(CELL_TEXTS, min_size=2, max_size=2), min_size=1, max_size=6))
def test_write_csv_and_read_table_round_trip(tmp_path_factory, rows):
    path = tmp_path_factory.getbasetemp() / "round-trip.csv"
    write_csv(pd.DataFrame(rows, columns=["x", "y"]), path)
    assert get_cells(read_table(path)) == rows


IDS = st.sampled_from(["a", "b", "c", "d", None])


@settings(deadline=None, derandomize=True)
@given(st.lists(st.tuples(IDS, IDS), min_size=1, max_size=8))
def test_link_clusters_matches_transitive_closure_in_any_row_order(rows):
    table = pd.DataFrame(rows, dtype=object)
    clusters = link_clusters(table[0], table[1])
    adjacency = np.eye(len(rows)) + [
        [any(x and x == y for x, y in zip(a, b, strict=True)) for b in rows] for a in rows
    ]
    reachable = np.linalg.matrix_power(adjacency, len(rows)) > 0
    np.testing.assert_array_equal(clusters[:, None] == clusters, reachable)
    reversed_clusters = link_clusters(table[0][::-1], table[1][::-1])[::-1]
    has_id = table.notna().any(axis=1)
    np.testing.assert_array_equal(clusters[has_id], reversed_clusters[has_id])
