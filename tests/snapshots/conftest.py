import numpy as np
import pandas as pd
import pytest
from PIL import ExifTags, Image
from pydicom import Dataset
from pydicom.uid import SecondaryCaptureImageStorage, generate_uid

from fairderm.study.study import Study

IMAGE_COUNT = 12


@pytest.fixture
def add_photos(tmp_path):
    """Return a function that appends images to `photos/`. Every identifier contains `PLANTED`."""
    directory = tmp_path / "photos"

    def write_photos(count):
        directory.mkdir(exist_ok=True)
        table_path, rows = directory / "labels.csv", []
        start = len(pd.read_csv(table_path)) if table_path.exists() else 0
        for index in range(start, start + count):
            coarse_pixels = np.random.default_rng(index).integers(
                256, size=(6, 8, 3), dtype=np.uint8
            )
            image = Image.fromarray(coarse_pixels).resize((48, 36))
            name = f"img{index:03}.{('jpg', 'png', 'dcm')[index % 3]}"
            (write_dicom if name.endswith("dcm") else write_with_exif)(image, directory / name)
            rows.append(
                {
                    "image": name,
                    "label": ("benign", "cancer")[index % 2],
                    "patient_id": f"PLANTED-MRN-{index // 2}",
                    "lesion_id": f"PLANTED-LESION-{index}",
                    "patient_name": f"PLANTED-NAME-{index}",
                    "sex": "FM"[index // 2 % 2],
                    "clinic": ("North", "South", "East")[index % 3],
                }
            )
        pd.DataFrame(rows).to_csv(table_path, mode="a", header=not start, index=False)
        return directory

    return write_photos


def write_with_exif(image, path):
    exif = Image.Exif()
    exif[ExifTags.Base.Artist] = "PLANTED-EXIF"
    image.save(path, exif=exif)


def write_dicom(image, path):
    dataset = Dataset()
    dataset.SOPClassUID, dataset.SOPInstanceUID = SecondaryCaptureImageStorage, generate_uid()
    dataset.PatientName = "PLANTED^DICOM"
    dataset.set_pixel_data(np.asarray(image), "RGB", 8)
    dataset.save_as(path, enforce_file_format=True)


@pytest.fixture
def photos(add_photos):
    return add_photos(IMAGE_COUNT)


@pytest.fixture
def create_study(fairderm_cli, tmp_path, monkeypatch):
    """Return a function that runs `init` on a data set, and changes to the study's directory."""

    def run_init(data_path, *options):
        fairderm_cli("init", tmp_path / "study", "--data", data_path, "--profile", "demo", *options)
        monkeypatch.chdir(tmp_path / "study")
        return Study(tmp_path / "study")

    return run_init
