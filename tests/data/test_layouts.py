import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

from fairderm.cli.data import app
from fairderm.data.layouts import read_dataset
from fairderm.errors import InputError

MASK = np.full((12, 16), 255, np.uint8)
ISIC_2019_GROUND_TRUTH = (
    "image,MEL,NV,BCC,AK,BKL,DF,VASC,SCC,UNK\r\n"
    "ISIC_1_downsampled,1.0,0,0,0,0,0,0,0,0\r\nISIC_2,0,0,0,0,1.0,0,0,0,0\r\n"
)
ISIC_2019_METADATA = (
    "image,age_approx,anatom_site_general,lesion_id,sex\nISIC_2,55,,L,male\nISIC_1,,,,\n"
)
HAM10000_METADATA = (
    "lesion_id,image_id,dx,dx_type,age,sex\nH1,a,mel,histo,,unknown\nH1,b,akiec,histo,5.0,male\n"
)
DERM7PT_FILES = {
    "release_v0/meta/meta.csv": "case_num,diagnosis,sex,clinic,derm\n"
    "1,melanoma (in situ),male,FCl/Fcl067.jpg,FCl/Fcl068.jpg\n2,melanosis,male,A/n1.JPG,A/n2.jpg\n",
    "release_v0/meta/test_indexes.csv": "indexes\n0\n",
    **{
        f"release_v0/images/{stem}.jpg": None
        for stem in ("FCL/Fcl067", "FCL/Fcl068", "A/n1", "A/n2")
    },
}
PH2_FILES = {
    f"PH2 Dataset images/{case}/{case}{file}".replace("#", case): None
    for case in ("IMD001", "IMD002")
    for file in ("_Dermoscopic_Image/#.bmp", "_lesion/#_lesion.bmp", "_roi/#_R1_Label4.bmp")
}
PH2_TEXT_TABLE = (
    "|| Name || Histological Diagnosis || Clinical Diagnosis || Asymmetry | Streaks ||\n"
    "|| IMD001 ||   || 1 || 2 | A ||\n|| IMD002 || Lentigo Maligna || 2 || 0 | P ||\n\nLegend:\n"
)
LAYOUTS = {
    "isic2019": (
        {
            "ISIC_2019_Training_GroundTruth.csv": ISIC_2019_GROUND_TRUTH,
            "ISIC_2019_Training_Metadata.csv": ISIC_2019_METADATA,
            "Input/ISIC_1_downsampled.jpg": None,
            "Input/ISIC_2.jpg": None,
        },
        {"label": ["melanoma", "benign keratosis"], "lesion": [None, "L"], "age": [None, 55]},
    ),
    "isic2018": (
        {
            "ISIC2018_Task1-2_Training_Input/ISIC_1.jpg": None,
            "ISIC2018_Task1-2_Training_Input/LICENSE.txt": "terms",
            "ISIC2018_Task1_Training_GroundTruth/ISIC_1_segmentation.png": MASK,
        },
        {"image": ["ISIC_1"], "label": [None], "mask": ["ISIC_1_segmentation.png"]},
    ),
    "ham10000": (
        {
            "HAM10000_metadata": HAM10000_METADATA,
            "HAM10000_images_part_1/a.jpg": MASK,
            "ham10000_images_part_1/a.jpg": MASK,
            "HAM10000_images_part_2/b.jpg": None,
            "HAM10000_segmentations_lesion_tschandl/b_segmentation.png": MASK,
        },
        {
            "label": ["melanoma", "actinic keratosis"],
            "sex": [None, "male"],
            "mask": [None, "b_segmentation.png"],
        },
    ),
    "isic-archive": (
        {
            "metadata.csv": "isic_id,copyright_license,diagnosis,diagnosis_1,diagnosis_2,"
            "diagnosis_3,fitzpatrick_skin_type\n"
            "a,CC-0,,Malignant,Malignant melanocytic proliferations (Melanoma),,IV\n"
            'b,CC-0,,Malignant,Epidermal,"Squamous cell carcinoma, NOS",\n'
            "c,CC-0,,Malignant,,,\nd,CC-0,seborrheic keratosis,,,,I\n",
            **dict.fromkeys(["a.JPG", "b.jpg", "c.jpg", "d.jpg"]),
        },
        {
            "label": ["melanoma", "squamous cell carcinoma", "malignant", "benign keratosis"],
            "skin_tone": [4, None, None, 1],
        },
    ),
    "ph2": (
        PH2_FILES | {"PH2_dataset.txt": PH2_TEXT_TABLE},
        {
            "label": ["nevus", "melanoma"],
            "path": ["IMD001.bmp", "IMD002.bmp"],
            "mask": ["IMD001_lesion.bmp", "IMD002_lesion.bmp"],
        },
    ),
    "derm7pt": (DERM7PT_FILES, {"label": ["melanoma", "melanosis"], "image": ["Fcl068", "n2"]}),
    "pad-ufes-20": (
        {
            "metadata.csv": "patient_id,lesion_id,gender,fitspatrick,diagnostic,img_id\n"
            "P1,7,FEMALE,3.0,SEK,a.png\nP2,7,,,NEV,b.png\n",
            "images/imgs_part_1/a.png": None,
            "images/imgs_part_2/b.jpg": None,
        },
        {"label": ["benign keratosis", "nevus"], "lesion": ["P1_7", "P2_7"]},
    ),
    "fitzpatrick17k": (
        {
            "fitzpatrick17k.csv": ",md5hash,fitzpatrick,label,nine_partition_label,url_alphanum\n"
            "0,0a,-1,psoriasis,x,httpa.jpg\n1,0b,6,acne,x,httpb.jpg\n",
            "data/0a": None,
            "data/httpb.jpg": None,
        },
        {"label": ["psoriasis", "acne"], "skin_tone": [None, 6]},
    ),
    "isic2018-task3": (
        {
            "ISIC2018_Task3_Training_GroundTruth/ISIC2018_Task3_Training_GroundTruth.csv": "image,"
            "MEL,NV,BCC,AKIEC,BKL,DF,VASC\na,1.0,0,0,0,0,0,0\nb,0,0,0,1.0,0,0,0\n",
            "ISIC2018_Task3_Test_GroundTruth.csv": "image,MEL,NV,BCC,AKIEC,BKL,DF,VASC\n"
            "c,1,0,0,0,0,0,0\n",
            "ISIC2018_Task3_Training_LesionGroupings.csv": "image,lesion_id,"
            "diagnosis_confirm_type\nb,H2,histopathology\na,H1,histopathology\n",
            **dict.fromkeys(f"ISIC2018_Task3_Training_Input/{stem}.jpg" for stem in "ab"),
        },
        {"label": ["melanoma", "actinic keratosis"], "lesion": ["H1", "H2"]},
    ),
    "isic2020": (
        {
            "ISIC_2020_Training_GroundTruth.csv": "image_name,diagnosis,benign_malignant,target\n"
            "a,unknown,benign,0\nb,melanoma,malignant,1\n",
            "ISIC_2020_Training_GroundTruth_v2.csv": "image_name,patient_id,lesion_id,"
            "anatom_site_general_challenge,diagnosis,benign_malignant,target\n"
            "a,IP_1,IL_1,torso,unknown,benign,0\nb,IP_1,IL_2,,melanoma,malignant,1\n",
            "train/a.dcm": "a copy",
            **dict.fromkeys(["jpeg/train/a.jpg", "jpeg/train/b.jpg"]),
        },
        {"label": ["benign", "melanoma"], "lesion": ["IL_1", "IL_2"], "site": ["torso", None]},
    ),
    "isic2024": (
        {
            "ISIC_2024_Training_GroundTruth.csv": "isic_id,malignant\na,0.0\nb,1.0\n",
            "ISIC_2024_Training_Supplement.csv": "isic_id,attribution,copyright_license,lesion_id,"
            "iddx_1\nb,South,CC-BY,IL_1,Malignant\na,North,CC-0,,Benign\n",
            "ISIC_2024_Training_Input/metadata.csv": "isic_id,patient_id\na,IP_1\nb,IP_2\n",
            **dict.fromkeys(f"ISIC_2024_Training_Input/{stem}.jpg" for stem in "ab"),
        },
        {
            "label": ["benign", "malignant"],
            "patient": ["IP_1", "IP_2"],
            "lesion": [None, "IL_1"],
            "attribution": ["North", "South"],
        },
    ),
    "milk10k": (
        {
            "MILK10k_Training_Metadata.csv": "lesion_id,isic_id,copyright_license,skin_tone_class\n"
            "IL_1,a,CC-BY-NC,0\nIL_1,b,CC-BY-NC,0\nIL_2,c,CC-BY-NC,5\n",
            "MILK10k_Test_Metadata.csv": "lesion_id,isic_id,skin_tone_class\nIL_3,d,3\n",
            "MILK10k_Training_GroundTruth.csv": "lesion_id,MEL,NV,SCCKA\n"
            "IL_2,0.0,0.0,1.0\nIL_1,1.0,0.0,0.0\n",
            **dict.fromkeys(["Input/IL_1/a.jpg", "Input/IL_1/b.jpg", "Input/IL_2/c.jpg"]),
        },
        {
            "label": ["melanoma", "melanoma", "squamous cell carcinoma"],
            "skin_tone_class": ["0", "0", "5"],
        },
    ),
    "ddi": (
        {
            "ddi_metadata.csv": ",DDI_ID,DDI_file,skin_tone,malignant,disease\n"
            "0,1,01.png,56,TRUE,melanoma\n1,2,02.png,12,False,wart\n2,3,03.png,34,False,scar\n",
            **dict.fromkeys(["01.png", "02.png", "03.png"]),
        },
        {"label": ["malignant", "benign", "benign"], "skin_tone": ["V-VI", "I-II", "III-IV"]},
    ),
    "scin": (
        {
            "dataset/scin_cases.csv": "case_id,age_group,sex_at_birth,fitzpatrick_skin_type,"
            "image_1_path,image_2_path,image_3_path\n"
            "-10,AGE_80_OR_ABOVE,FEMALE,FST5,dataset/images/a.png,dataset/images/b.png,\n"
            "20,AGE_UNKNOWN,OTHER_OR_UNSPECIFIED,NONE_SELECTED,dataset/images/c.png,,\n"
            "30,AGE_18_TO_29,MALE,FST1,dataset/images/d.png,dataset/images/b.png,\n",
            "dataset/scin_labels.csv": "case_id,weighted_skin_condition_label\n"
            "20,\"{'Eczema': 0.5, 'Acne': 0.5}\"\n-10,\"{'Acne': 0.3, 'Eczema': 0.7}\"\n"
            "30,{'Acne': 1.0}\n",
            **dict.fromkeys(f"dataset/images/{stem}.png" for stem in "abcd"),
        },
        {
            "label": ["eczema", None, None, "acne"],
            "patient": ["-10", "-10", "20", "-10"],
            "sex": ["female", "female", None, "male"],
            "age": [80, 80, None, 18],
            "skin_tone": [5, 5, None, 1],
        },
    ),
    "folders": (
        dict.fromkeys(["all/train/mole/1.jpg", "all/test/Mole/2.png", "all/train/=1+1/1.jpg"]),
        {"image": ["=1+1/1", "Mole/2", "mole/1"], "label": ["=1+1", "mole", "mole"]},
    ),
    "table": (
        {
            "Export.csv": "\ufeff;File Name;Diagnosis;Gender;Skin type;Camera;cluster\r\n"
            "0;1e5.JPG;nevus; F ;Type V;A;x\r\n;;;;;;\r\n1;007;melanoma;unknown;-1;B;y\r\n",
            **dict.fromkeys(["photos/007.jpg", "photos/1e5.jpg", "masks/007.png"]),
        },
        {
            "image": ["007", "1e5"],
            "sex": [None, "female"],
            "skin_tone": [None, 5],
            "Camera": ["B", "A"],
            "own cluster": ["y", "x"],
            "mask": ["007.png", None],
        },
    ),
}


def get_column_values(table, name):
    cells = [None if pd.isna(cell) else cell for cell in table[name]]
    return [cell and Path(cell).name for cell in cells] if name in ("path", "mask") else cells


def run_check(*arguments):
    result = CliRunner().invoke(app, ["check", *map(str, arguments)], catch_exceptions=False)
    return json.loads(result.stdout) if "--json" in arguments else result.stdout


@pytest.mark.parametrize("layout", LAYOUTS)
def test_read_dataset_detects_layout(write_files, layout):
    files, expected = LAYOUTS[layout]
    directory = write_files(files)
    dataset = read_dataset(directory)
    assert dataset.layout == layout
    assert {name: get_column_values(dataset.table, name) for name in expected} == expected
    assert all(Path(path).is_file() for path in dataset.table["path"])
    problems = run_check(directory, "--json")["problems"]
    assert (problems["broken_images"], problems["repeated_rows"]) == (0, layout == "scin")


@pytest.mark.parametrize("layout", ["isic2018-task3", "isic2024", "milk10k", "scin"])
def test_read_dataset_finds_related_tables_from_path_of_first(write_files, layout):
    files, expected = LAYOUTS[layout]
    dataset = read_dataset(write_files(files) / next(iter(files)))
    assert {name: get_column_values(dataset.table, name) for name in expected} == expected
    assert dataset.table["path"].notna().all()


def test_isic_2024_reads_kaggle_tables(write_files):
    files = {
        "train-metadata.csv": "isic_id,target,patient_id,iddx_1,copyright_license\n"
        "a,0,IP_1,Indeterminate,CC-BY\nb,1,IP_1,Malignant,CC-BY\n",
        "test-metadata.csv": "isic_id,patient_id,copyright_license\nc,IP_2,CC-BY\n",
        "sample_submission.csv": "isic_id,target\nc,0.3\n",
    }
    assert run_check(write_files(files), "--json")["classes"] == {"benign": 1, "malignant": 1}


def test_check_turns_column_off_in_public_layout(write_files):
    summary = run_check(write_files(LAYOUTS["ddi"][0]), "--skin-tone-column", "none", "--json")
    assert (summary["layout"], summary["groups"]) == ("ddi", {})


def test_check_counts_only_classes_with_images(write_files):
    files = LAYOUTS["fitzpatrick17k"][0].copy()
    del files["data/0a"]
    directory = write_files(files)
    assert run_check(directory, "--json")["classes"] == {"acne": 1}
    assert "Listed classes without a usable image: 1" in run_check(directory)


@pytest.mark.parametrize(("step", "is_predictive"), [(2, True), (3, False)])
def test_check_reports_missingness_that_predicts_label(write_files, step, is_predictive):
    table = pd.DataFrame({"image": range(60), "label": ["benign", "melanoma"] * 30, "sex": "f"})
    table.loc[:30:step, "sex"] = None
    output = run_check(write_files({"t.csv": table.to_csv(index=False)}))
    message = "sex predicts the label: 100% of the 16 rows without it are benign, against 32%"
    assert (message in output, "predicts the label" in output) == (is_predictive, is_predictive)


def test_check_names_unsupported_images_and_ignores_result_tables(write_files):
    files = {"x/1.jpg": None, "y/2.jpg": None, "y/3.gif": "GIF89a", "out.csv": "image,cluster\n1,0"}
    output = run_check(write_files(files))
    assert "layout: folders" in output
    assert "Problems:\n  Files that look like images but are not read: .gif: 1 (y/3.gif)" in output


def test_check_applies_encoding(write_files):
    directory = write_files({"t.csv": "image,label\na,Łódź\n".encode("cp1250")})
    assert run_check(directory, "--encoding", "windows-1250", "--json")["classes"] == {"Łódź": 1}


def test_check_requires_path_outside_study(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match="PATH is required outside a study"):
        run_check()


def test_derm7pt_selects_clinical_images(write_files):
    directory = write_files(DERM7PT_FILES) / "release_v0"
    for dataset in (
        read_dataset(directory / "clinic"),
        read_dataset(directory / "meta/meta.csv", {"image": "clinic"}),
    ):
        assert dataset.kind == "clinical"
        assert get_column_values(dataset.table, "path") == ["Fcl067.jpg", "n1.jpg"]


def test_ph2_reads_spreadsheet(write_files):
    directory = write_files(PH2_FILES)
    rows = [["Legend", "A absent"], *[[]] * 10, [None, None, "Clinical Diagnosis"]]
    rows += [["Image Name", "Histological Diagnosis", "Common Nevus", "Atypical Nevus", "Melanoma"]]
    rows += [["IMD001", None, None, "X", None], ["IMD002", "Lentigo Maligna", None, None, "X"]]
    pd.DataFrame(map(pd.Series, rows)).to_excel(
        directory / "PH2_dataset.xlsx", index=False, header=False
    )
    assert get_column_values(read_dataset(directory).table, "label") == ["nevus", "melanoma"]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (HAM10000_METADATA.replace("akiec", "xyz"), "row 3: 'xyz' in column 'dx'"),
        (ISIC_2019_GROUND_TRUTH.replace("ISIC_2,0", "ISIC_2,1"), "row 3: exactly one"),
        ("Foto,Befund\na,x\n", "--image-column, --label-column"),
        ("image,diagnosis,target\na,x,1\n", "any of diagnosis, target"),
        ("image,label\na,x\nb,x\na.jpg,y\n", "rows 2 and 4"),
        ("image,label\na,x\n,y\n", "row 3: column 'image' is blank"),
        ("image,label,age\na,x,999\n", "row 2: 999"),
        ("image,label,skin_tone\na,x,7\n", "row 2: '7'"),
    ],
)
def test_read_dataset_rejects_invalid_table(write_files, table, message):
    with pytest.raises(InputError, match=message):
        read_dataset(write_files({"t.csv": table, "a.jpg": None}))


def test_isic_2019_reads_incomplete_metadata_and_rejects_malformed_metadata(write_files):
    directory = write_files(LAYOUTS["isic2019"][0])
    write_files({"ISIC_2019_Training_Metadata.csv": "image,lesion_id\nISIC_2,L\nISIC_1,K\n"})
    assert get_column_values(read_dataset(directory).table, "lesion") == ["K", "L"]
    write_files(
        {"ISIC_2019_Training_Metadata.csv": ISIC_2019_METADATA + "ISIC_3,5,,,male,surplus\n"}
    )
    with pytest.raises(InputError, match=r"Metadata.csv, row 4"):
        read_dataset(directory)


def test_isic_archive_maps_melanomas_from_diagnosis_3(write_files):
    table = 'isic_id,copyright_license,diagnosis_3\na,CC-0,"Melanoma, NOS"\nb,CC-0,Melanoma in situ'
    assert run_check(write_files({"metadata.csv": table}), "--json")["classes"] == {"melanoma": 2}


def test_check_accepts_sex_age_and_skin_tone_flags(write_files):
    directory = write_files({"t.csv": "image,label,Sexe,Âge,Peau\na,x,F,40,II\nb,y,?,,-1\n"})
    flags = ["--sex-column", "sexe", "--age-column", "âge", "--skin-tone-column", "peau"]
    summary = run_check(directory, *flags, "--json")
    assert summary["groups"] == {"sex": {"female": 1}, "skin_tone": {"2": 1}}
    assert [summary["not_given"][name] for name in ("sex", "age", "skin_tone")] == [1, 1, 1]


def test_read_dataset_rejects_missing_path(tmp_path):
    with pytest.raises(InputError, match="clinic does not exist"):
        read_dataset(tmp_path / "clinic")


def test_read_dataset_rejects_ambiguous_tables(write_files):
    directory = write_files({"train.csv": "image,label\na,x\n", "test.csv": "image,label\nb,y\n"})
    with pytest.raises(InputError, match="several tables"):
        read_dataset(directory)
    assert get_column_values(read_dataset(directory / "test.csv").table, "image") == ["b"]


def test_missing_file_does_not_resolve_to_same_name_in_other_directory(write_files):
    directory = write_files({"t.csv": "image,label\na\\1.jpg,x\nb\\1.jpg,y\n", "a/1.jpg": None})
    assert get_column_values(read_dataset(directory).table, "path") == ["1.jpg", None]


def test_table_resolves_external_paths_and_mask_column(write_files, tmp_path):
    table = f"image,label,mask\n../a.png,x,a.png\n{tmp_path}/b.png,y,\n"
    write_files({"meta/t.csv": table, "a.png": None, "b.png": None, "meta/annotations/a.png": MASK})
    rows = read_dataset(tmp_path / "meta").table
    assert [Path(path).resolve() for path in rows["path"]] == [
        tmp_path / f"{name}.png" for name in "ab"
    ]
    assert get_column_values(rows, "mask") == ["a.png", None]


def test_check_accepts_column_flags_and_reports_each_problem(write_files):
    table = "Foto,Befund,Person,sex\na,x,1,f\nb,x,1,f\nc,y,2,unknown\nd,,3,m\nd,,3,m\ne,y,4,\n"
    images = {"a.png": MASK, "c.png": MASK, "b.jpg": "<html>", "d.jpg": None, "extra.jpg": None}
    directory = write_files({"t.csv": table} | images)
    flags = ["--image-column", "foto", "--label-column", "Befund", "--patient-column", "Person"]
    summary = run_check(directory, *flags, "--json")
    assert (summary["images"], summary["patients"], summary["classes"]) == (5, 3, {"x": 1, "y": 1})
    assert (summary["usable"], summary["listed_classes"]) == (3, {"x": 2, "y": 2})
    assert (summary["groups"]["sex"], summary["not_given"]["sex"]) == ({"female": 1, "male": 1}, 1)
    assert summary["problems"] == {
        "missing_images": 1,
        "unlabelled": 1,
        "repeated_rows": 1,
        "images_without_row": 1,
        "masks_without_image": 0,
        "broken_images": 1,
        "duplicate_files": 1,
        "conflicting_duplicates": 1,
    }
    output = run_check(directory, *flags)
    assert "Identical files: a (x), c (y)" in output
    assert "Read as missing in 'sex': (blank) 1, 'unknown' 1" in output
    assert "e is missing" in output
    assert "b.jpg is not a JPEG" in output


@pytest.mark.parametrize(
    ("file", "image_count", "class_count", "melanoma_count"),
    [
        ("ISIC_2019_Training_GroundTruth.csv", 25331, 8, 4522),
        ("HAM10000_metadata.csv", 10015, 7, 1113),
        ("isic-archive-metadata.csv", 10015, 8, 1113),
        ("pad-ufes-20-metadata.csv", 2298, 6, 52),
        ("fitzpatrick17k.csv", 16577, 114, None),
    ],
)
def test_check_matches_official_totals(real_data, file, image_count, class_count, melanoma_count):
    summary = run_check(real_data / "tables" / file, "--json")
    assert (summary["images"], len(summary["classes"])) == (image_count, class_count)
    if melanoma_count:
        assert summary["classes"]["melanoma"] == melanoma_count
    else:
        assert summary["not_given"]["skin_tone"] == 565


@pytest.mark.parametrize(
    ("file", "class_counts", "lesion_count"),
    [
        ("ISIC_2019_Training_GroundTruth.csv", [867, 3323, 2624, 239, 4522, 12875, 628, 253], None),
        ("HAM10000_metadata.csv", [327, 514, 1099, 115, 1113, 6705, 142], 7470),
        ("pad-ufes-20-metadata.csv", [730, 845, 235, 52, 244, 192], None),
    ],
)
def test_check_matches_official_class_counts(real_data, file, class_counts, lesion_count):
    summary = run_check(real_data / "tables" / file, "--json")
    assert [summary["classes"][name] for name in sorted(summary["classes"])] == class_counts
    assert lesion_count in (None, summary["lesions"])


def test_pad_ufes_subset_matches_published_row_count(real_data):
    labels = read_dataset(real_data / "tables/pad-ufes-20-metadata.csv").table["label"]
    assert labels.isin(["melanoma", "nevus", "benign keratosis"]).sum() == 531
