import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

MARKUP_LABEL = "<script>alert(1)</script>"


@pytest.fixture
def photos(tmp_path, monkeypatch, draw_skin):
    """A plain directory in the working directory, in which `c` is `a` mirrored."""
    monkeypatch.chdir(tmp_path)
    (directory := Path("photos")).mkdir()
    images = {"a": draw_skin(0), "b": draw_skin(1), "c": np.fliplr(draw_skin(0)), "d": draw_skin(2)}
    for name, image in images.items():
        Image.fromarray(image).save(directory / f"{name}.jpg")
    return directory


@pytest.fixture
def run_duplicates(fairderm_cli):
    """Return a function that runs the command on `photos`, without pretrained weights."""

    def run_command(*options, out="clusters.csv", code=0):
        arguments = "data", "duplicates", "photos", "--no-pretrained", "--out", out
        return fairderm_cli(*arguments, *options, code=code)

    return run_command


def write_labels(directory):
    table = pd.DataFrame(
        {
            "image": list("abcd"),
            "label": ["nevus", "nevus", MARKUP_LABEL, "melanoma"],
            "patient": ["p1", "p2", "p3", "p3"],
        }
    )
    table.to_csv(directory / "labels.csv", index=False)


def read_clusters(path="clusters.csv"):
    table = pd.read_csv(path)
    assert list(table) == ["image", "cluster"]
    return sorted(table.groupby("cluster")["image"].sum())


def test_plain_directory_is_clustered_and_can_hold_the_output(photos, run_duplicates):
    for _ in range(2):
        output = run_duplicates("--report", "photos/sheet.html", out="photos/clusters.csv")
        assert read_clusters("photos/clusters.csv") == ["ac", "b", "d"]
    assert "Images: 4, of which 2 have a near-duplicate" in output.out


def test_ids_join_clusters_unless_ignored(photos, run_duplicates):
    write_labels(photos)
    run_duplicates()
    assert read_clusters() == ["acd", "b"]
    run_duplicates("--ignore-ids")
    assert read_clusters() == ["ac", "b", "d"]


def test_conflicting_labels_are_named_and_escaped(photos, run_duplicates):
    write_labels(photos)
    summary = json.loads(run_duplicates("--report", "sheet.html", "--json").out)
    assert summary["groups"] == [
        {"cluster": 0, "images": ["a", "c"], "conflicting_labels": [MARKUP_LABEL, "nevus"]}
    ]
    page = Path("sheet.html").read_text(encoding="utf-8")
    assert "Conflicting labels:</b> &lt;script&gt;alert(1)&lt;/script&gt;; nevus" in page
    assert "<script" not in page
    assert page.count("data:image/jpeg") == 2
    assert "2 different patient ids" in page


def test_corrupt_image_is_reported_and_keeps_its_row(photos, run_duplicates):
    (photos / "b.jpg").write_bytes(b"not an image")
    assert "b.jpg" in run_duplicates().err
    assert read_clusters() == ["ac", "b", "d"]


@pytest.mark.parametrize(
    ("out", "report", "expected"),
    [
        ("photos/labels.csv", "sheet.html", "would overwrite an input"),
        ("clusters.csv", "photos/a.jpg", "would overwrite an input"),
        ("same.csv", "same.csv", "--out and --report are both"),
    ],
)
def test_output_overwrites_nothing(out, report, expected, photos, run_duplicates):
    write_labels(photos)
    assert expected in run_duplicates("--report", report, out=out, code=1).err


def test_directory_without_images_is_rejected(photos, run_duplicates):
    for path in photos.iterdir():
        path.unlink()
    assert "photos" in run_duplicates(code=1).err
    assert not Path("clusters.csv").exists()
