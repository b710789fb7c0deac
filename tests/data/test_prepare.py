import numpy as np
import pandas as pd
import pytest
from PIL import Image

from fairderm.data.attributes import add_attributes
from fairderm.data.layouts import read_dataset
from fairderm.data.phantoms import ARTIFACT_RATES, PhantomConfig, draw_phantoms
from fairderm.data.prepare import prepare_dataset
from fairderm.data.store import Store, unpack_masks
from fairderm.errors import InputError

LEFT_HALF_MASK = np.tile(np.uint8([255] * 8 + [0] * 8), (12, 1))


@pytest.fixture
def build_store(write_files, tmp_path):
    def write_and_prepare(table, files, name="data", **options):
        write_files(
            {f"{name}/{file}": content for file, content in ({"labels.csv": table} | files).items()}
        )
        return prepare_dataset(tmp_path / name, tmp_path / f"{name}-store", size=10, **options)

    return write_and_prepare


def build_image_files(*names):
    return dict.fromkeys(f"{name}.png" for name in names)


def test_store_aligns_rows_images_and_masks(build_store, write_files):
    grey_levels = {"b": 30, "a": 90, "c": 150}
    files = {
        f"{name}.png": np.full((12, 24, 3), level, np.uint8) for name, level in grey_levels.items()
    }
    mask_directory = (
        write_files({"masks/b_segmentation.png": LEFT_HALF_MASK, "masks/z.png": LEFT_HALF_MASK})
        / "masks"
    )
    store = build_store("image,label\nb,x\nc,y\na,y\n", files, masks=mask_directory)
    assert store.table["path"].tolist() == ["a.png", "b.png", "c.png"]
    assert store.images[:, 0, 0, 0].tolist() == [90, 30, 150]
    assert store.table["aspect"].tolist() == [2, 2, 2]
    assert store.table["has_mask"].tolist() == [False, True, False]
    lesion_masks = unpack_masks(store.masks, 10)
    assert lesion_masks[1, :, :5].all()
    assert lesion_masks.sum() == 50
    assert store.meta["counts"]["masks_without_image"] == 1


def test_store_is_independent_of_row_order_and_location(write_files, tmp_path):
    rows = ["a,x,L2,F", "b,y,,f", "c,y,L1,m", "d,y,,"]
    files = {f"{name}.png": np.full((4, 4), ord(name), np.uint8) for name in "abcd"}
    for location, ordered_rows in (("one", rows), ("twö 2", rows[::-1])):
        table = {"labels.csv": "\n".join(["image,label,lesion,sex", *ordered_rows])}
        write_files(
            {f"{location}/data/{file}": content for file, content in (table | files).items()}
        )
        prepare_dataset(tmp_path / location / "data", tmp_path / location / "store", size=8)
    for name in ("table.parquet", "images.npy", "masks.npy", "meta.json"):
        first, second = (tmp_path / location / "store" / name for location in ("one", "twö 2"))
        assert first.read_bytes() == second.read_bytes()


def test_corrupt_images_are_listed_or_skipped_and_counted(build_store, tmp_path, caplog):
    table = "image,label,sex\na,x,f\nmissing,x,f\nempty,y,m\npage,y,f\ne,y,m\n"
    files = build_image_files("a", "e") | {"empty.jpg": "", "page.jpg": "<html></html>"}
    with pytest.raises(InputError, match=r"(?s)empty.jpg.*missing.*page.jpg.*data.skip_bad_images"):
        build_store(table, files)
    assert [path.name for path in tmp_path.iterdir()] == ["data"]
    store = build_store(table, files, skip_bad=True)
    assert store.table["image"].tolist() == ["a", "e"]
    assert len(store.images) == len(store.masks) == 2
    assert store.meta["skipped"]["classes"] == {"x": 1, "y": 2}
    assert "Skipped by sex: female 2, male 1" in caplog.text


def test_clusters_link_lesions_patients_and_duplicate_files(build_store):
    table = "image,label,lesion,patient\na,x,L,\nb,x,L,P\nc,x,,P\nd,x,,\ne,x,,\nf,x,,\ng,y,,\n"
    store = build_store(
        table, build_image_files(*"abcde") | {"f.png": LEFT_HALF_MASK, "g.png": LEFT_HALF_MASK}
    )
    images_by_cluster = store.table.groupby("cluster")["image"].sum()
    assert sorted(images_by_cluster) == ["abc", "d", "e", "fg"]
    assert store.meta["counts"]["duplicate_files"] == 1
    assert store.meta["counts"]["conflicting_duplicates"] == 1


def test_excluded_diagnoses_are_counted_and_need_no_file(build_store):
    table = "image,label\na,Melanoma\nb,wart\nc,\n"
    store = build_store(table, build_image_files("a"), labels=["melanoma", "nevus"])
    assert store.table["label"].tolist() == ["melanoma"]
    assert store.meta["counts"]["other_diagnoses"] == {"wart": 1}
    assert store.meta["counts"]["unlabelled"] == 1
    with pytest.raises(InputError, match="Its diagnoses are: Melanoma, wart"):
        build_store(table, {}, labels=["nevus"])


def test_unlabelled_dataset_keeps_all_rows(write_files, tmp_path):
    directory = write_files({"in/ISIC2018_Task1-2_Training_Input/ISIC_1.jpg": None}) / "in"
    assert len(prepare_dataset(directory, tmp_path / "store", size=8).images) == 1


def test_overlap_matches_global_id_or_content_but_not_local_id(build_store):
    table = "image,label\nISIC_0000071_downsampled,x\n1,x\n2,x\n"
    training_store = build_store(
        table, build_image_files("ISIC_0000071_downsampled", "1") | {"2.png": LEFT_HALF_MASK}
    )
    table = "image,label\nISIC_0000071,x\n1,x\ncopy,x\n"
    external_store = build_store(
        table,
        build_image_files("ISIC_0000071", "1") | {"copy.png": LEFT_HALF_MASK},
        "o",
        exclude=training_store,
    )
    assert external_store.table["image"].tolist() == ["1"]
    assert (len(external_store.images), external_store.meta["counts"]["overlap"]) == (1, 2)
    with pytest.raises(InputError, match="1 are also in the training data"):
        build_store("image,label\nISIC_0000071,x\n", {}, "same", exclude=training_store)


def test_attributes_are_joined_and_parsed(build_store, write_files):
    artifact_table = ";image;Hair;ink;label\n0;a.png;0,25;-1;wrong\n1;z.png;1;0;wrong\n"
    table = "image,label,ink,Clinic,dose,gender\na_downsampled,x,yes,Oslo,12,f\nb,y,,oslo ,3,m\n"
    store = build_store(
        table,
        build_image_files("a_downsampled", "b"),
        artifacts=write_files({"artifacts.csv": artifact_table}) / "artifacts.csv",
        attributes=["hair", "ink", "clinic", "dose", "gender", "ruler"],
    )
    np.testing.assert_array_equal(
        store.table[["hair", "ink", "dose", "ruler"]],
        [[0.25, 1, 12, np.nan], [np.nan, np.nan, 3, np.nan]],
    )
    assert store.table[["clinic", "gender", "label"]].to_numpy().tolist() == [
        ["oslo", "female", "x"],
        ["oslo", "male", "y"],
    ]
    assert store.meta["counts"]["artifact_rows_without_image"] == 1
    assert store.meta["counts"]["images_without_artifact_row"] == 1


def test_invalid_score_error_names_file_and_row(build_store):
    with pytest.raises(InputError, match=r"labels.csv, row 2: 'O.5'"):
        build_store(
            "image,label,hair\nc,x,O.5\na,x,0.1\nb,x,1\n",
            build_image_files(*"abc"),
            attributes=["hair"],
        )


def test_store_rejects_newer_format_version(build_store):
    directory = build_store("image,label\na,x\n", build_image_files("a")).folder
    (directory / "meta.json").write_text('{"format": 99}')
    with pytest.raises(InputError, match="Upgrade"):
        Store(directory)


def test_published_artifact_scores_all_match_isic_2019(real_data):
    table = read_dataset(real_data / "tables/ISIC_2019_Training_GroundTruth.csv").table
    scores_path = real_data / "published/isic_inferred_wocarcinoma.csv"
    table, counts = add_attributes(table, ["hair"], scores_path, None)
    assert (table["hair"].notna().sum(), counts["artifact_rows_without_image"]) == (20599, 0)


def test_phantoms_are_deterministic_and_flagged(write_files, tmp_path):
    config = "count: 40\nmasks: 0.5\nartifact_labels: 0.5\n"
    config_path = write_files({"config.yaml": config}) / "config.yaml"
    first, second = (
        prepare_dataset(config_path, tmp_path / name, size=32, attributes=list(ARTIFACT_RATES))
        for name in "ab"
    )
    assert first.meta == second.meta
    assert (first.meta["phantom"], first.meta["images"]) == (True, 40)
    assert 0 < first.table["has_mask"].sum() < 40
    assert 0 < first.table["ruler"].isna().sum() < 40
    assert first.table["lesion"].nunique() < 40


def test_phantoms_match_labels_with_lower_separation_on_dark_skin(tmp_path):
    draw_phantoms(PhantomConfig(count=500), tmp_path)
    table = pd.read_csv(tmp_path / "labels.csv")
    for row, name in table["image"].items():
        pixels = np.asarray(Image.open(tmp_path / f"images/{name}.jpg"), float)
        is_lesion = np.asarray(Image.open(tmp_path / f"masks/{name}_mask.png")) > 0
        red, _, blue = np.median(pixels[is_lesion], axis=0)
        table.loc[row, ["blueness", "corner"]] = blue / red, pixels[0, 0].mean()
    assert ((table["corner"] < 20) == table["dark_corner"]).mean() > 0.95
    light_correlation, dark_correlation = (
        group["blueness"].corr((group["label"] == "melanoma").astype(float))
        for _, group in table.groupby(table["skin_tone"] > 3)
    )
    assert 0.2 < dark_correlation < light_correlation - 0.15


@pytest.mark.parametrize(
    ("config", "message"),
    [("cuont: 3", "unknown key 'cuont'"), ("masks: 2", "masks must be"), ("[", "not valid YAML")],
)
def test_read_dataset_rejects_invalid_phantom_config(write_files, config, message):
    with pytest.raises(InputError, match=message):
        read_dataset(write_files({"config.yaml": config}) / "config.yaml")
