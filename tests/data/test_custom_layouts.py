import pandas as pd
import pytest

from fairderm.data.layouts import read_dataset
from fairderm.errors import InputError


def list_values(dataset, name):
    return [None if pd.isna(cell) else cell for cell in dataset.table[name]]


def list_image_files(*directories):
    return {f"{directory}/{index}.jpg": None for index, directory in enumerate(directories)}


@pytest.mark.parametrize(
    ("directories", "expected_labels", "expected_outer_level"),
    [
        (["train_set/x", "train_set/y", "Test Set/x", "val-data/y"], "xyxy", None),
        (["North/x", "North/y", "South/x", "South/y"], "xyxy", ["North"] * 2 + ["South"] * 2),
        (["North/mel", "South/nv"], ["mel", "nv"], ["North", "South"]),
        (["mel/North", "mel/South", "nv/North", "nv/South"], ["mel", "mel", "nv", "nv"], None),
        (["x/Ann", "x/Bob", "y/Cy", "y/Di"], "xxyy", None),
        (["x/p1", "x/p2", "x/p3", "y/p1", "y/p2", "y/p3"], "xxxyyy", None),
        (["malignant/mel", "benign/nv"], ["malignant", "benign"], None),
    ],
)
def test_nested_directories_select_class_level(
    write_files, directories, expected_labels, expected_outer_level
):
    dataset = read_dataset(write_files(list_image_files(*directories)))
    assert list_values(dataset, "label") == list(expected_labels)
    if expected_outer_level:
        assert list_values(dataset, "directory_1") == expected_outer_level
    else:
        assert "directory_1" not in dataset.table


def test_column_options_name_directory_levels(write_files):
    directory = write_files(list_image_files("A/x", "A/y", "B/x", "B/y"))
    assert list_values(read_dataset(directory, {"label": "directory_1"}), "label") == list("AABB")
    dataset = read_dataset(directory, {"patient": "directory_1"})
    assert list_values(dataset, "patient") == list("AABB")
    write_files({"t.csv": "image,sex\n0,f\n1,m\n2,f\n3,m\n9,m\n"})
    dataset = read_dataset(directory, {"label": "folder"})
    assert list_values(dataset, "label") == [*"xyxy", None]
    assert list_values(dataset, "directory_1") == [*"AABB", None]


@pytest.mark.parametrize(
    "table",
    [
        "image,mel,nv,other,ruler\na,1.0,0.0,0,1\nb,0,1,0,1\nc,0,1,0,0\n",
        "image,sex_f,sex_m,dx_mel,dx_nv\na,1,0,True,False\nb,0,1,False,True\nc,1,0,no,yes\n",
        "image,mel,age,nv\na,x,5,\nb,,6,x\nc,,7,X\n",
    ],
)
def test_one_hot_labels_are_detected(write_files, table):
    assert list_values(read_dataset(write_files({"t.csv": table})), "label") == ["mel", "nv", "nv"]


def test_one_hot_labels_allow_unmarked_row_and_reject_typo(write_files):
    table = "image,p,q,r\na,1.00E+00,0E-01,0\nb,0,1,0\nc,0,1,0\nd,1,0,0\ne,0,0,{}\n"
    directory = write_files({"t.csv": table.format("n/a")})
    assert list_values(read_dataset(directory), "label") == [*"pqqp", None]
    with pytest.raises(InputError, match="row 6: exactly one of p, q, r"):
        read_dataset(write_files({"t.csv": table.format("l")}))


def test_ambiguous_one_hot_labels_require_a_list(write_files):
    directory = write_files({"t.csv": "image,p,q,r,s\na,1,0,1,0\nb,0,1,1,0\nc,1,0,0,1\n"})
    with pytest.raises(InputError, match="p,q or r,s"):
        read_dataset(directory)
    assert list_values(read_dataset(directory, {"label": "r, s"}), "label") == list("rrs")
    with pytest.raises(InputError, match="row 2: exactly one of p, r"):
        read_dataset(directory, {"label": "p,r"})


@pytest.mark.parametrize(
    "labels",
    [
        "file,diagnosis\nB.JPG,y\na.jpg,x\na.jpg,x\n",
        "patient_id,lesion,x,y\nP1,1,1,0\nP2,1,0,1\n",
        "Case ID,dx\nC2,y\nC1,x\n",
        "MRN,dx\nP2,y\nP1,x\n",
    ],
)
@pytest.mark.parametrize("path", [".", "images.csv"])
def test_labels_are_joined_from_second_table(write_files, labels, path):
    images = "image,patient,lesion,case_id\na,P1,1,C1\nb,P2,1,C2\nc,P3,1,C3\n"
    dataset = read_dataset(write_files({"images.csv": images, "labels.csv": labels}) / path)
    if labels.startswith("file") and path == ".":
        assert list_values(dataset, "patient") == ["P2", "P1"]
    else:
        assert list_values(dataset, "label") == ["x", "y", None]
        assert list_values(dataset, "lesion") == ["P1_1", "P2_1", "P3_1"]


def test_second_table_rejects_conflicting_labels(write_files):
    files = {"images.csv": "image,lesion\na,L\n", "labels.csv": "lesion,dx\nL,x\nL,y\n"}
    with pytest.raises(InputError, match=r"labels.csv, row 3: lesion 'L' is listed twice"):
        read_dataset(write_files(files))
    directory = write_files({"labels.csv": "lesion,x,y\nK,1,0\nL,1,1\n"})
    with pytest.raises(InputError, match=r"labels.csv, row 3: exactly one of x, y"):
        read_dataset(directory, {"label": "x,y"})


@pytest.mark.parametrize("value", [None, "none"])
def test_disabled_column_is_not_parsed_and_cannot_match_its_role(write_files, value):
    directory = write_files({"t.csv": "image,label,Skin Tone,MRN\na,x,pale,1\n"})
    dataset = read_dataset(directory, {"skin_tone": value, "patient": value})
    assert list(dataset.table.columns[-2:]) == ["own Skin Tone", "MRN"]
    assert list_values(dataset, "patient") == [None]


def test_label_column_is_never_an_id(write_files):
    directory = write_files({"t.csv": "image,lesion\na,x\nb,y\n"})
    assert list_values(read_dataset(directory, {"label": "lesion"}), "lesion") == [None, None]
    with pytest.raises(InputError, match="both the label and the lesion id"):
        read_dataset(directory, {"label": "lesion", "lesion": "lesion"})
