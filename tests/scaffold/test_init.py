"""`fairderm init` on user data, and the first stages of the study that it creates."""

import subprocess
import zlib

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from typer.testing import CliRunner

from fairderm.cli.app import app
from fairderm.config.params import read_params
from fairderm.errors import InputError
from fairderm.scaffold.ignore_files import migrate_ignore_files
from fairderm.study.study import Study

IMAGE_COUNT = 90
COLUMN_FLAGS = ["--label-column", "Befund", "--lesion-column", "Fall", "--sex-column", "Geschlecht"]
TASK_FLAGS = [*COLUMN_FLAGS, "--positive", "psoriasis"]
ATTRIBUTE_FLAGS = ["--confounders", "clinic,zoom", "--sensitive", "language"]


def write_images(directory, *relative_paths):
    """Write a noise image, seeded by its path, at each of `relative_paths`. Return `directory`."""
    for relative_path in relative_paths:
        path = directory / relative_path
        path.parent.mkdir(parents=True, exist_ok=True)
        rng = np.random.default_rng(zlib.crc32(f"{directory.name}/{relative_path}".encode()))
        Image.fromarray(rng.integers(256, size=(12, 16, 3), dtype=np.uint8)).save(path)
    return directory


@pytest.fixture
def write_class_directories(tmp_path):
    """Return a function that writes one image per label, as `ROOT/LABEL/INDEX.png`."""

    def write_dataset(*labels, root="dataset"):
        paths = [f"{label}/{index}.png" for index, label in enumerate(labels)]
        return write_images(tmp_path / root, *paths)

    return write_dataset


@pytest.fixture
def run_init(tmp_path):
    """Return a function that runs `init`, and returns the settings and the printed overview."""

    def invoke_init(data_path, *options, study_name="study", copy=False):
        directory, options = tmp_path / study_name, options if copy else (*options, "--no-copy")
        arguments = ["init", directory, "--data", data_path, *options]
        arguments += [] if "--profile" in options else ["--profile", "demo"]
        result = CliRunner().invoke(app, [*map(str, arguments)], catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return read_params(directory / "params.yaml"), " ".join(result.stdout.split())

    return invoke_init


@pytest.fixture
def run_split_stages(run_stages, tmp_path):
    """Return a function that runs a study's stages up to both splits, without MLflow."""

    def run_study(study_name="study"):
        path = tmp_path / study_name / "params.yaml"
        path.write_text(path.read_text().replace("tracking: true", "tracking: false"))
        return run_stages(path.parent, "prepare cluster artifacts split fair_split")

    return run_study


@pytest.fixture
def case_table():
    """Metadata with non-standard headers, inconsistent spellings and missing values."""
    indices = range(IMAGE_COUNT)
    return pd.DataFrame(
        {
            "Photo": [f"{index:03}" for index in indices],
            "Befund": np.resize(["Eczema", "Psoriasis", "Eczema"], IMAGE_COUNT),
            "Fall": [f"L{index % 60}" if index < 75 else None for index in indices],
            "Geschlecht": np.resize(["w", "M", "Female", "m", "unknown"], IMAGE_COUNT),
            "Clinic": np.resize(
                ["North", "north ", "South", "North", "South", "?", "South"], IMAGE_COUNT
            ),
            "Zoom": np.resize(["1,5", "10", "2", "20"], IMAGE_COUNT),
            "Language": np.resize(["de", "DE", "fr", "fr", "not recorded", "de"], IMAGE_COUNT),
        }
    )


@pytest.fixture
def excel_dataset(tmp_path, case_table):
    """A directory with `case_table` as `cases.xlsx`, and its images."""
    image_paths = [f"2024/{name}.JPG" for name in case_table.Photo]
    directory = write_images(tmp_path / "photos", *image_paths)
    case_table.to_excel(directory / "cases.xlsx", index=False, startrow=2)
    return directory


@pytest.mark.slow
def test_init_reads_workbook_with_custom_headers(run_init, excel_dataset, run_split_stages):
    _, overview = run_init(excel_dataset, *TASK_FLAGS, *ATTRIBUTE_FLAGS, copy=True)
    assert "Positive Psoriasis (30) Negative Eczema (60)" in overview
    assert "Trap sets on Clinic, Zoom" in overview
    assert "Fairness Psoriasis by sex, Psoriasis by Language" in overview
    assert "no NoiseCrop" in overview
    assert "Time roughly" in overview

    study = run_split_stages()
    correlations = study.read_index("split")["levels"][-1]["correlations"]
    assert {row["attribute"] for row in correlations} == {"Clinic=North", "Clinic=South", "Zoom"}
    tasks = study.read_index("fair-split")["tasks"].values()
    assert {task["attribute"]: (task["groups"], task["without_group"]) for task in tasks} == {
        "sex": ({"female": 36, "male": 36}, 18),
        "Language": ({"de": 45, "fr": 30}, 15),
    }


@pytest.mark.slow
def test_splits_are_invariant_to_row_order_and_group_names(
    run_init, excel_dataset, case_table, run_split_stages
):
    run_init(excel_dataset, *TASK_FLAGS, *ATTRIBUTE_FLAGS, copy=True)
    original_study = run_split_stages()
    renamed_table = case_table.replace({"Clinic": {"South": "Alps"}, "Language": {"fr": "ar"}})
    renamed_table.sample(frac=1, random_state=0).to_excel(excel_dataset / "cases.xlsx", index=False)
    run_init(excel_dataset, *TASK_FLAGS, *ATTRIBUTE_FLAGS, study_name="shuffled")
    shuffled_study = run_split_stages("shuffled")

    split_paths = sorted(original_study.outputs.glob("*split/*.parquet"))
    assert len(split_paths) == 4
    lesions = original_study.load_store("main").table.set_index("image")["lesion"]
    for path in split_paths:
        expected = pd.read_parquet(path)
        actual = pd.read_parquet(shuffled_study.outputs / path.relative_to(original_study.outputs))
        run_columns = [
            name for name in expected if expected[name].isin(["train", "val", "test"]).all()
        ]
        assert run_columns
        assert actual[["image", *run_columns]].equals(expected[["image", *run_columns]])
        sets_per_lesion = expected.groupby(expected["image"].map(lesions))[run_columns].nunique()
        assert sets_per_lesion.max(axis=None) == 1


@pytest.mark.parametrize(
    ("labels", "options", "expected_positive", "expected_negative"),
    [
        (["normal", "=1+1", "=1+1"], [], ["=1+1"], ["normal"]),
        (["benign", "cancer", "cancer"], [], ["cancer"], ["benign"]),
        (["not wart", "wart", "wart"], [], ["wart"], ["not wart"]),
        (["no", "yes", "yes"], [], ["yes"], ["no"]),
        (["1", "2", "2"], ["--positive", "2"], ["2"], ["1"]),
        (["wart", "wart", "corn"], ["--positive", "WART"], ["wart"], ["corn"]),
        (["wart", "corn", "corn"], ["--negative", "wart"], ["corn"], ["wart"]),
        (["0", "1", "1"], [], ["1"], ["0"]),
        (["benign", "malignant", "malignant"], [], ["malignant"], ["benign"]),
        (["Melanoma", "Nevus", "Basal Cell Carcinoma"], [], ["Melanoma"], ["Nevus"]),
        (["melanoma", "nevus", "wart"], ["--negative", "nevus"], ["melanoma"], ["nevus"]),
        (["melanoma", "nevus", "wart"], ["--negative", "rest"], ["melanoma"], ["nevus", "wart"]),
    ],
)
def test_init_derives_task_from_class_directories(
    run_init, write_class_directories, labels, options, expected_positive, expected_negative
):
    settings, overview = run_init(write_class_directories(*labels), *options)
    task = settings.task
    assert task.positive == expected_positive
    assert [name for name in task.negative if name in labels] == expected_negative
    assert set(labels) <= {*task.positive, *task.negative, *task.left_out}
    assert (settings.trap.biases, settings.fairness.enabled) == ([0], False)
    assert "no lesion or patient ids" in overview


def test_init_rejects_unassigned_diagnosis(run_init, write_class_directories, tmp_path):
    with pytest.raises(InputError, match=r"\['melanoma in situ'\].*--negative"):
        run_init(write_class_directories("melanoma", "nevus", "melanoma in situ"))
    assert not (tmp_path / "study").exists()


@pytest.mark.slow
def test_stages_reject_diagnosis_added_after_init(
    run_init, write_class_directories, run_split_stages
):
    run_init(write_class_directories("melanoma", "nevus"))
    write_class_directories("melanoma", "nevus", "melanomma")
    with pytest.raises(InputError, match="melanomma"):
        run_split_stages()


def test_init_joins_confounder_table_to_class_directories(run_init, write_class_directories):
    directory = write_class_directories("wart", "corn", "corn")
    (directory / "table.csv").write_text("file,camera\n0.png,a\n1.png,b\n2.png,a\n")
    with pytest.raises(InputError, match="--label-column folder"):
        run_init(directory)
    _, overview = run_init(
        directory, "--label-column", "folder", "--confounders", "camera", "--positive", "wart"
    )
    assert "Positive wart (1) Negative corn (2)" in overview
    assert "Trap sets on camera" in overview


def test_init_rejects_column_flag_without_table(run_init, write_class_directories):
    with pytest.raises(InputError, match=r"no CSV or Excel table.*'Person'"):
        run_init(write_class_directories("wart", "corn", "corn"), "--patient-column", "Person")


def test_init_ignores_unrelated_table_in_class_directories(run_init, write_class_directories):
    directory = write_class_directories("wart", "corn", "corn")
    (directory / "schedule.csv").write_text("day,nurse\nMonday,A\n")
    _, overview = run_init(directory, "--label-column", "folder", "--positive", "wart")
    assert "Positive wart (1)" in overview


def test_init_counts_supplied_and_inferred_annotations(run_init, write_class_directories, tmp_path):
    mask_directory = write_images(tmp_path / "masks", "0_mask.png")
    artifact_path = tmp_path / "artifacts.csv"
    artifact_path.write_text("Pen,File\nyes,0.png\nno,1.png\n")
    options = ("--masks", mask_directory, "--artifacts", artifact_path, "--positive", "a")
    settings, overview = run_init(write_class_directories("a", "b", "b"), *options)
    assert settings.artifacts.names == settings.trap.attributes == ["Pen"]
    assert "Artifacts 2 given, 1 to be inferred Masks 1 given, 2 to be inferred" in overview


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        (["--confounders", "clinik"], "Did you mean Clinic"),
        (["--confounders", "Befund"], "no column 'Befund' to use"),
        (["--sensitive", "Fall"], "no column 'Fall' to use"),
        (["--sensitive", "age"], "no column 'age' to use"),
        (["--positive", "psoriasys"], "Did you mean Psoriasis"),
        (["--positive", "eczema", "--negative", "eczema"], "both --positive and --negative"),
        (["--positive", "eczema", "--positive", "psoriasis"], "--positive has every class"),
        (["--image-column", "Fall", "--lesion-column", "Photo"], "is blank"),
        (["--profile", "gup"], "Did you mean gpu"),
        (["--reuse", "."], "no segmenter or artifact model"),
        (["--positive", "eczema", "--ood", "absent"], "absent does not exist"),
        (["--positive", "eczema", "--name", "psoriasis"], "--name is 'psoriasis'"),
    ],
)
def test_init_rejects_invalid_option_before_writing(
    run_init, excel_dataset, tmp_path, monkeypatch, options, expected_message
):
    monkeypatch.chdir(excel_dataset)
    flags = COLUMN_FLAGS[:2] if "--lesion-column" in options else COLUMN_FLAGS
    with pytest.raises(InputError, match=expected_message):
        run_init(excel_dataset, *flags, *options)
    assert not (tmp_path / "study").exists()


def test_init_rejects_non_numeric_cell_in_numeric_confounder(run_init, excel_dataset, case_table):
    case_table.loc[1, "Zoom"] = "1O"
    case_table.to_excel(excel_dataset / "cases.xlsx", index=False)
    with pytest.raises(InputError, match="row 3: '1O'"):
        run_init(excel_dataset, *COLUMN_FLAGS, "--confounders", "zoom")


def test_init_rejects_all_images_missing_and_warns_of_some(run_init, tmp_path):
    directory = tmp_path / "dataset"
    directory.mkdir()
    (directory / "table.csv").write_text("image,label\na,yes\nb,no\n")
    with pytest.raises(InputError, match="none of the listed images"):
        run_init(directory)
    _, overview = run_init(write_images(directory, "a.png"))
    assert "1 listed without a file, such as b." in overview


def test_init_rejects_study_inside_dataset(run_init, write_class_directories):
    with pytest.raises(InputError, match="inside its input"):
        run_init(write_class_directories("a", "b"), study_name="dataset/study")


def test_init_ignores_images_in_sibling_study(run_init, write_class_directories, tmp_path):
    write_class_directories("a", "b")
    table_path = tmp_path / "table.csv"
    table_path.write_text("image,label\n0,yes\n1,no\n")
    run_init(table_path)
    write_images(tmp_path / "study", "outputs/0.png")
    _, overview = run_init(table_path, study_name="second")
    assert "Positive yes (1) Negative no (1)" in overview


@pytest.mark.slow
def test_external_set_excludes_training_duplicates_and_other_diagnoses(
    run_init, write_class_directories, run_stages, tmp_path, caplog
):
    directory = write_class_directories("wart", "corn", "corn")
    external_directory = write_class_directories("Wart", "Corn", "Cyst", root="other")
    (directory / "wart/0.png").copy(external_directory / "Wart/copy.png")
    run_init(directory, "--ood", external_directory, "--positive", "wart", copy=True)
    caplog.set_level("INFO")
    study = run_stages(tmp_path / "study", "prepare")
    assert study.load_store("other").meta["classes"] == {"corn": 1, "wart": 1}
    assert "also in the training data, left out: 1" in caplog.text
    assert "Other diagnoses, left out: Cyst 1" in caplog.text


@pytest.mark.parametrize("copy", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_init_reads_virtual_path_of_derm7pt_clinical_images(
    run_init, write_class_directories, run_stages, tmp_path, copy
):
    image_paths = [f"images/{name}.jpg" for name in ("c1", "c2", "d1", "d2")]
    release_directory = write_images(tmp_path / "v0", *image_paths)
    (release_directory / "meta").mkdir()
    (release_directory / "meta/meta.csv").write_text(
        "case_num,diagnosis,clinic,derm\n1,melanoma,c1.jpg,d1.jpg\n2,blue nevus,c2.jpg,d2.jpg\n"
    )
    options = ("--ood", release_directory, "--ood", release_directory / "clinic")
    settings, _ = run_init(write_class_directories("melanoma", "nevus"), *options, copy=copy)
    study = run_stages(tmp_path / "study", "prepare")
    assert all((study.root / path).is_dir() for path in settings.outside.values())
    assert {name: study.load_store(name).table["image"].tolist() for name in settings.outside} == {
        "derm7pt-dermoscopic": ["d1", "d2"],
        "derm7pt-clinical": ["c1", "c2"],
    }


@pytest.mark.parametrize("labels", [["1", "2", "2"], ["wart", "corn", "corn"], ["bcc", "wart"]])
def test_init_requires_positive_class_if_names_do_not_decide(
    run_init, write_class_directories, labels
):
    with pytest.raises(InputError, match="Set --positive"):
        run_init(write_class_directories(*labels))


@pytest.fixture
def pad_table():
    """Metadata with the headers and codes of PAD-UFES-20."""
    return pd.DataFrame(
        {
            "patient_id": [f"PAT_{index}" for index in range(IMAGE_COUNT)],
            "lesion_id": range(IMAGE_COUNT),
            "img_id": [f"PAT_{index}_1_1.png" for index in range(IMAGE_COUNT)],
            "diagnostic": np.resize(["BCC", "SCC", "MEL", "NEV", "ACK"], IMAGE_COUNT),
            "gender": np.resize(["FEMALE", "MALE"], IMAGE_COUNT),
            "age": np.resize([30, 70, 70], IMAGE_COUNT),
            "fitspatrick": np.resize([1, 2, 5, 4], IMAGE_COUNT),
        }
    )


@pytest.mark.parametrize(
    ("headers", "options", "expected_name"),
    [
        ({}, [], "cancer"),
        ({"img_id": "photo", "diagnostic": "dx"}, [], "cancer"),
        ({}, ["--name", "Skin cancer"], "Skin cancer"),
    ],
)
def test_init_audits_named_task_by_every_attribute(
    run_init, pad_table, tmp_path, headers, options, expected_name
):
    directory = write_images(tmp_path / "photos", *pad_table["img_id"])
    pad_table.rename(columns=headers).to_excel(directory / "cases.xlsx", index=False)
    task_flags = [
        "--positive",
        "BCC",
        "--positive",
        "SCC",
        "--positive",
        "MEL",
        "--negative",
        "rest",
    ]
    settings, overview = run_init(directory, *task_flags, *options)
    assert (len(settings.task.positive), len(settings.task.negative)) == (3, 2)
    assert [(task.label, task.by) for task in settings.fairness.tasks] == [
        (expected_name, name) for name in ("sex", "age", "skin_tone")
    ]
    assert f"models:/fairderm-{expected_name.lower().replace(' ', '-')}@candidate" in overview
    assert "contain the patient id" in overview


def test_init_names_union_of_other_classes(run_init, write_class_directories):
    directory = write_class_directories("corn", "cyst", "wart")
    settings, _ = run_init(directory, "--positive", "corn", "--positive", "wart")
    assert settings.task.name == "corn-or-wart"


@pytest.mark.parametrize(
    ("confounders", "expected"),
    [("clinic", ["pen", "tape", "Clinic"]), ("tape,clinic", ["tape", "Clinic"])],
)
def test_init_combines_artifacts_with_confounders(
    run_init, excel_dataset, case_table, tmp_path, confounders, expected
):
    artifacts = case_table[["Photo"]].assign(
        pen=np.resize([0, 1], IMAGE_COUNT), tape=0.5, patient_name="Name " + case_table["Photo"]
    )
    artifacts.to_csv(tmp_path / "pen.csv", index=False)
    options = ("--artifacts", tmp_path / "pen.csv", "--confounders", confounders)
    settings, _ = run_init(excel_dataset, *TASK_FLAGS, *options)
    assert (settings.artifacts.names, settings.trap.attributes) == (["pen", "tape"], expected)


def test_init_groups_by_other_skin_tone_scale_if_column_is_off(run_init, case_table, tmp_path):
    directory = write_images(tmp_path / "photos", *(case_table["Photo"] + ".png"))
    table = case_table[["Photo"]].assign(
        label=np.resize(["benign", "cancer"], IMAGE_COUNT),
        skin_tone=np.resize([0, 3, 5], IMAGE_COUNT),
        city=np.resize(["Łódź", "Łódź", "Poznań", "Poznań"], IMAGE_COUNT),
    )
    table.to_csv(directory / "table.csv", index=False, encoding="cp1250")
    with pytest.raises(InputError, match="--skin-tone-column none"):
        run_init(directory, "--encoding", "cp1250")
    options = ("--skin-tone-column", "none", "--sensitive", "skin_tone", "--sensitive", "city")
    settings, _ = run_init(directory, "--encoding", "cp1250", *options, copy=True)
    assert (settings.data.columns, settings.data.encoding) == ({"skin_tone": None}, "cp1250")
    assert [task.by for task in settings.fairness.tasks] == ["own skin_tone", "city"]
    assert "Łódź" in (tmp_path / "study/data/snapshot/main/table.csv").read_text(encoding="utf-8")


@pytest.mark.slow
def test_reuse_copies_models_and_sets_cache(run_init, write_class_directories, tmp_path):
    directory, reused_study = write_class_directories("no", "yes"), tmp_path / "first"
    write_images(reused_study, "outputs/features/stored.png")
    settings, _ = run_init(directory, "--reuse", reused_study)
    assert settings.inputs == {"images": str(directory), "cache": str(reused_study)}

    write_images(reused_study, "outputs/masks/model/stored.png")
    settings, _ = run_init(directory, "--reuse", reused_study, study_name="second", copy=True)
    assert settings.inputs["cache"] == str(reused_study)
    assert (tmp_path / "second" / settings.inputs["segmenter"] / "stored.png").exists()


def read_tree(directory):
    return {path: path.is_file() and path.read_bytes() for path in directory.rglob("*")}


def test_init_names_every_owned_path_and_writes_nothing(fairderm_cli, tmp_path):
    write_images(tmp_path, "reports/thesis.png", "outputs/a.png", "data/snapshot/b.png")
    before = read_tree(tmp_path)
    message = fairderm_cli("init", tmp_path, code=1).err
    assert "data/snapshot, outputs, reports" in message
    assert read_tree(tmp_path) == before


def test_init_keeps_unrelated_files(fairderm_cli, tmp_path):
    (tmp_path / "data").mkdir()
    for name in ("data/catalogue.yaml", ".gitignore"):
        (tmp_path / name).write_text("mine")
    fairderm_cli("init", tmp_path)
    assert (tmp_path / "data/catalogue.yaml").read_text() == "mine"
    assert (tmp_path / ".gitignore").read_text().startswith("mine\n/outputs/")


@pytest.mark.parametrize("study_name", ["new/nested/study", "existing"])
def test_failed_init_leaves_nothing(
    run_init, write_class_directories, tmp_path, monkeypatch, study_name
):
    directory = write_class_directories("no", "yes")
    (tmp_path / "existing/reports").mkdir(parents=True)
    (tmp_path / "existing/.gitignore").write_text("mine")
    before = read_tree(tmp_path)

    def raise_error(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr("fairderm.snapshots.updating.track_directory", raise_error)
    with pytest.raises(OSError, match="No space"):
        run_init(directory, study_name=study_name, copy=True)
    assert read_tree(tmp_path) == before


@pytest.mark.slow
@pytest.mark.parametrize(
    ("data_path", "copy"), [(".", True), ("labels.csv", False), ("scans", True), ("scans", False)]
)
def test_git_ignores_images_and_tables_inside_study(run_init, tmp_path, data_path, copy):
    root = write_images(tmp_path / "study", "scans/no/0.png", "scans/yes/1.JPG", "unused.Tiff")
    (root / "labels.csv").write_text("image,label\n0,no\n1,yes\n")
    (root / "scans/notes.json").write_text("{}")
    (root / "analysis.py").write_text("")
    run_init(root / data_path, copy=copy)
    status = subprocess.run(
        ["git", "status", "--porcelain", "-uall"], cwd=root, capture_output=True
    )
    assert status.stdout == b"?? analysis.py\n"


def test_migration_of_ignore_files_is_idempotent(run_init, write_class_directories, tmp_path):
    root = tmp_path / "study"
    run_init(write_class_directories("no", "yes", root="study/scans"))
    for name in (".gitignore", ".git/info/exclude"):
        (root / name).write_text("/outputs/\n")
    migrate_ignore_files(Study(root))
    rules = (root / ".gitignore").read_text()
    migrate_ignore_files(Study(root))
    assert (root / ".gitignore").read_text() == rules
    names = ["scans/notes", "a.DCM", "labels.xlsx"]
    process = subprocess.run(
        ["git", "check-ignore", *names], cwd=root, capture_output=True, text=True
    )
    assert process.stdout.split() == names
