"""The snapshot that `init` writes, and its updates by the `import` stage and `data update`."""

import os
import shutil
import sys

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from fairderm.config.editing import edit_yaml
from fairderm.data.layouts import read_dataset
from fairderm.data.prepare import prepare_dataset
from fairderm.errors import InputError
from fairderm.pipeline.fingerprints import write_input_fingerprint
from fairderm.snapshots.changes import describe_changes
from fairderm.study.data_version import get_data_version
from fairderm.study.study import Study

SNAPSHOT = "data/snapshot/main"


def read_files(directory):
    return {
        path: (
            path.read_bytes(),
            path.stat().st_mode,
            path.stat().st_nlink,
            path.stat().st_mtime_ns,
        )
        for path in directory.rglob("*")
        if path.is_file()
    }


def read_snapshot_rows(study):
    return read_dataset(study.root / SNAPSHOT).table.set_index("image")


@pytest.fixture
def annotation_options(tmp_path):
    """`init` flags for a mask and an artifact table."""
    (tmp_path / "masks").mkdir()
    Image.fromarray(np.tri(36, 48, dtype=bool)).save(tmp_path / "masks/img000_mask.bmp")
    (tmp_path / "pen.csv").write_text(
        "image,pen,name\nimg000,yes,PLANTED-A\nimg001,0.25,PLANTED-B\n"
    )
    return "--masks", tmp_path / "masks", "--artifacts", tmp_path / "pen.csv"


@pytest.mark.slow
def test_snapshot_prepares_like_unchanged_originals(
    photos, create_study, annotation_options, run_stages, tmp_path
):
    originals = read_files(photos)
    study = create_study(photos, *annotation_options, "--confounders", "clinic")
    assert read_files(photos) == originals
    assert not [
        path for path, file in read_files(study.root / "data").items() if b"PLANTED" in file[0]
    ]

    actual = run_stages(study.root, "import_ prepare").load_store("main")
    expected = prepare_dataset(
        photos,
        tmp_path / "store",
        size=study.settings.data.size,
        masks=tmp_path / "masks",
        artifacts=tmp_path / "pen.csv",
        attributes=["pen"],
        keep_columns=["sex", "clinic"],
        pseudonym_key=study.settings.data.pseudonym_key,
    )
    np.testing.assert_array_equal(actual.images, expected.images)
    np.testing.assert_array_equal(actual.masks, expected.masks)
    # These columns derive from the files' names and bytes, which sanitizing changes.
    columns = expected.table.columns.drop(["path", "content", "mask_key", "cluster"])
    pd.testing.assert_frame_equal(actual.table[columns], expected.table[columns])
    assert (actual.meta["name"], actual.meta["masks"]) == ("photos", 1)


@pytest.mark.slow
def test_import_applies_changes_incrementally_and_keeps_manual_files(
    photos, add_photos, create_study, run_stages
):
    study = create_study(photos)
    snapshot = study.root / SNAPSHOT
    (snapshot / "images/img001.png").copy(snapshot / "images/manual.png")
    (snapshot / "images/img001.png").copy(snapshot / "images/unlisted.png")
    with (snapshot / "table.csv").open("a") as file:
        file.write("manual,,cancer\n")
    run_stages(study.root, "import_ prepare")
    assert not describe_changes(Study(study.root))["changed"]

    add_photos(1)
    table = pd.read_csv(photos / "labels.csv").drop(index=11)
    table.loc[0, "label"], table.loc[3, "sex"] = "cancer", "F"
    table.to_csv(photos / "labels.csv", index=False)
    (photos / "img007.png").copy(photos / "img004.png")
    expected = {
        "added": ["img012"],
        "removed": ["img011"],
        "modified": ["img004"],
        "relabelled": ["img000"],
        "updated": ["img003"],
    }
    assert describe_changes(Study(study.root)).items() >= expected.items()

    before, tracked = read_files(snapshot / "images"), (study.root / "data.dvc").read_text()
    run_stages(study.root, "import_")
    after = read_files(snapshot / "images")
    changed_names = {path.name for path in before | after if before.get(path) != after.get(path)}
    assert changed_names == {"img012.jpg", "img011.png", "img004.png"}
    assert read_snapshot_rows(study).loc[["img000", "manual"], "label"].tolist() == ["cancer"] * 2
    assert (study.root / "data.dvc").read_text() != tracked
    assert describe_changes(Study(study.root)).items() >= expected.items()


@pytest.mark.slow
def test_import_keeps_snapshot_if_source_is_absent_or_incomplete(
    photos, create_study, run_stages, fairderm_cli, tmp_path
):
    study = create_study(photos)
    before = read_files(study.root / "data")
    moved = photos.rename(tmp_path / "moved")
    run_stages(study.root, "import_")
    photos.mkdir()
    run_stages(study.root, "import_")
    (moved / "labels.csv").copy_into(photos)
    run_stages(study.root, "import_")
    assert "has no images" in fairderm_cli("data", "update", code=1).err

    shutil.copytree(moved, photos, dirs_exist_ok=True)
    pd.read_csv(moved / "labels.csv").head(4).to_csv(photos / "labels.csv", index=False)
    with pytest.raises(InputError, match="lacks 8 of the snapshot's 12 images"):
        run_stages(study.root, "import_")
    assert read_files(study.root / "data") == before

    (photos / "img000.jpg").unlink()
    fairderm_cli("data", "update", "--force")
    assert read_snapshot_rows(study)["path"].notna().tolist() == [True] * 4
    assert len(list((study.root / SNAPSHOT / "images").iterdir())) == 4


@pytest.mark.slow
def test_import_adds_column_that_settings_start_to_use(photos, create_study, run_stages):
    study = create_study(photos)
    assert "clinic" not in read_snapshot_rows(study)
    with edit_yaml(study.root / "params.yaml") as params:
        params["trap"]["attributes"] = ["clinic"]
    run_stages(study.root, "import_")
    assert read_snapshot_rows(study)["clinic"].tolist() == ["North", "South", "East"] * 4


@pytest.mark.slow
def test_corrupt_image_is_stored_empty_and_reported(photos, create_study, run_stages):
    (photos / "img000.jpg").write_text("PLANTED")
    study = create_study(photos)
    assert (study.root / SNAPSHOT / "images/img000.png").read_bytes() == b""
    with pytest.raises(InputError, match="img000"):
        run_stages(study.root, "prepare")


@pytest.mark.slow
def test_data_update_moves_outside_data_under_dvc(
    photos, create_study, annotation_options, fairderm_cli, tmp_path
):
    study = create_study(photos, "--no-copy", *annotation_options)
    assert "data update PATH" in fairderm_cli("data", "update", code=1).err
    fairderm_cli("data", "update", photos)
    study = Study(study.root)
    assert study.settings.inputs == {"images": SNAPSHOT}
    write_input_fingerprint(study, "inputs", "images")
    assert f"md5: {get_data_version(study)}.dir" in (study.root / "data.dvc").read_text()

    # A clone has no record of the masks and the artifact table.
    (study.root / ".sources.local.json").unlink()
    fairderm_cli("data", "update", photos)
    rows = read_snapshot_rows(study)
    assert (rows["mask"].count(), rows["pen"].dropna().tolist()) == (1, ["1.0", "0.25"])


@pytest.mark.slow
def test_unchanged_import_loads_no_heavy_library(photos, create_study, run_command):
    create_study(photos)
    result = run_command(
        sys.executable,
        "-X",
        "importtime",
        shutil.which("fairderm", path=sys.prefix + "/bin"),
        "stage",
        "import",
    )
    modules = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "fairderm.snapshots.updating" in modules
    assert not modules & {"pandas", "torch", "dvc", "cv2"}


def write_pixel(path, level):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("L", (4, 4), level).save(path)
    os.utime(path, ns=(0, 0))


def add_image_behind_symlink(root):
    write_pixel(root / "elsewhere/c.bmp", 3)


def swap_names(root):
    first, second = root / "photos/no/a.bmp", root / "elsewhere/b.bmp"
    temporary = first.rename(root / "temporary")
    second.rename(first)
    temporary.rename(second)


def edit_image_in_place(root):
    write_pixel(root / "elsewhere/b.bmp", 9)


@pytest.mark.parametrize("change", [add_image_behind_symlink, swap_names, edit_image_in_place])
@pytest.mark.parametrize("data_path", ["photos", "photos/labels.csv", "tables/labels.csv"])
def test_fingerprint_of_outside_data_follows_content(
    create_study, run_stages, tmp_path, change, data_path
):
    write_pixel(tmp_path / "photos/no/a.bmp", 1)
    write_pixel(tmp_path / "elsewhere/b.bmp", 2)
    (tmp_path / "photos/yes").symlink_to(tmp_path / "elsewhere")
    if data_path.endswith(".csv"):
        (tmp_path / data_path).parent.mkdir(exist_ok=True)
        (tmp_path / data_path).write_text(
            "image,label\n../photos/no/a.bmp,no\n../photos/yes/b.bmp,yes\n"
        )
    root = create_study(tmp_path / data_path, "--no-copy").root
    first = run_stages(root, "import_").read_index("import")
    (tmp_path / "photos/no/a.bmp").touch()
    assert run_stages(root, "import_").read_index("import") == first
    write_pixel(tmp_path / "photos/no/a.bmp", 1)
    change(tmp_path)
    assert run_stages(root, "import_").read_index("import") != first
    assert str(tmp_path) not in str(first)
