"""Generate synthetic data sets, so that the pipeline runs without a download.

Metrics on phantoms test the software; they are not scientific results.
"""

from dataclasses import asdict, dataclass, fields
from pathlib import Path

import cv2
import numpy as np
import pandas as pd

from fairderm.data.diagnoses import BENIGN_KERATOSIS, MELANOMA, NEVUS
from fairderm.data.drawing import ARTIFACTS, Canvas, Lesion
from fairderm.data.tables import write_csv
from fairderm.errors import InputError
from fairderm.storage import write_json
from fairderm.yaml_files import read_yaml

MARKER_FILE = "phantoms.json"
STYLES = ("dermoscopic", "clinical")
CONFIG_BOUNDS = {
    "count": (1, 2_000_000),
    "seed": (0, 2**32),
    "size": (32, 1024),
    "masks": (0.0, 1.0),
    "artifact_labels": (0.0, 1.0),
}
# Probability of each artifact, as (benign, melanoma).
ARTIFACT_RATES = {
    "dark_corner": (0.28, 0.42),
    "hair": (0.45, 0.35),
    "gel_border": (0.24, 0.32),
    "gel_bubble": (0.30, 0.38),
    "ruler": (0.27, 0.42),
    "ink": (0.18, 0.27),
    "patches": (0.24, 0.13),
}
CLINICAL_ARTIFACTS = ("hair", "ruler", "ink")
# Mean atypia of melanomas by skin type, in standard deviations from the benign mean.
# It is lower on dark skin, so that the fairness audit has a known gap to detect.
CLASS_SEPARATION = (2.7, 2.7, 2.6, 1.5, 1.1, 0.9)


@dataclass(frozen=True)
class PhantomConfig:
    """Parameters of a phantom data set. The field names are the configuration file's keys.

    Attributes:
        count: Number of images.
        seed: Random seed, which is also part of every id.
        size: Image side, in pixels.
        masks: Expected fraction of images that have a mask.
        artifact_labels: Expected fraction of images that have artifact labels.
        style: One of `STYLES`.
    """

    count: int = 1600
    seed: int = 0
    size: int = 64
    masks: float = 1.0
    artifact_labels: float = 1.0
    style: str = "dermoscopic"


def read_phantom_config(path: Path) -> PhantomConfig:
    """Read and validate the YAML phantom configuration at `path`.

    Raises:
        InputError: The file is not a mapping, or has an unknown key or an invalid value.
    """
    settings = read_yaml(path)
    valid_keys = [field.name for field in fields(PhantomConfig)]
    if not isinstance(settings, dict):
        raise InputError(
            f"{path} is not a phantom configuration. Expected a mapping with keys from: "
            f"{', '.join(valid_keys)}."
        )
    for key, value in settings.items():
        if key not in valid_keys:
            raise InputError(f"{path}: unknown key {key!r}. Use: {', '.join(valid_keys)}.")
        if key == "style":
            if value not in STYLES:
                raise InputError(f"{path}: style must be {' or '.join(STYLES)}, not {value!r}.")
            continue
        minimum, maximum = CONFIG_BOUNDS[key]
        if type(value) not in (int, type(minimum)) or not minimum <= value <= maximum:
            raise InputError(
                f"{path}: {key} must be a number from {minimum} to {maximum}, not {value!r}."
            )
    return PhantomConfig(**settings)


def draw_phantoms(config: PhantomConfig | Path, output_directory: Path) -> None:
    """Render a phantom data set in the custom table layout.

    Args:
        config: The parameters, or the path of a YAML file that contains them.
        output_directory: Receives `images/`, `masks/`, `labels.csv` and `MARKER_FILE`.

    Raises:
        InputError: The configuration file is invalid.
    """
    if not isinstance(config, PhantomConfig):
        config = read_phantom_config(Path(config))
    for name in ("images", "masks"):
        (output_directory / name).mkdir(parents=True, exist_ok=True)
    write_json(output_directory / MARKER_FILE, asdict(config))
    rng = np.random.default_rng(config.seed)
    canvas = Canvas(config.size, rng, clinical=config.style == "clinical")
    allowed_artifacts = CLINICAL_ARTIFACTS if canvas.clinical else ARTIFACTS
    rows: list[dict[str, object]] = []
    while len(rows) < config.count:
        metadata, lesion = _sample_case(rng, f"{config.seed}_{len(rows):06d}")
        is_melanoma = metadata["label"] == MELANOMA
        image_count = 1 + (rng.random() < 0.25)
        for _ in range(min(image_count, config.count - len(rows))):
            image_id = f"phantom_{config.seed}_{len(rows):06d}"
            artifact_labels = {
                name: int(rng.random() < rates[is_melanoma] and name in allowed_artifacts)
                for name, rates in ARTIFACT_RATES.items()
            }
            artifacts = [name for name, is_present in artifact_labels.items() if is_present]
            pixels, mask = canvas.render_lesion(lesion, artifacts)
            _write_image(output_directory / "images" / f"{image_id}.jpg", pixels[..., ::-1])
            if rng.random() < config.masks:
                _write_image(output_directory / "masks" / f"{image_id}_mask.png", mask)
            is_labelled = rng.random() < config.artifact_labels
            rows.append({"image": image_id, **metadata, **(artifact_labels if is_labelled else {})})
    table = pd.DataFrame(rows)
    artifact_dtypes = {name: "Int64" for name in ARTIFACT_RATES if name in table}
    write_csv(table.astype(artifact_dtypes), output_directory / "labels.csv")


def _sample_case(rng: np.random.Generator, case_id: str) -> tuple[dict[str, object], Lesion]:
    label = (MELANOMA, NEVUS, BENIGN_KERATOSIS)[np.searchsorted((0.33, 0.8), rng.random())]
    skin_tone = int(rng.integers(1, 7))
    metadata: dict[str, object] = {
        "label": label,
        "lesion": f"lesion_{case_id}",
        "patient": f"patient_{case_id}",
        "sex": "female" if rng.random() < 0.5 else "male",
        "age": 5 * round(min(max(rng.normal(48 if label == NEVUS else 60, 15), 15), 90) / 5),
        "skin_tone": skin_tone,
    }
    lesion = Lesion(
        skin_tone=skin_tone,
        atypia=rng.normal(CLASS_SEPARATION[skin_tone - 1] if label == MELANOMA else 0),
        waxiness=rng.normal(2.5 if label == BENIGN_KERATOSIS else 0),
        radius=rng.uniform(0.19, 0.28),
        border_phases=rng.uniform(0, 2 * np.pi, 4),
    )
    return metadata, lesion


def _write_image(path: Path, pixels: np.ndarray) -> None:
    path.write_bytes(cv2.imencode(path.suffix, pixels)[1].tobytes())
