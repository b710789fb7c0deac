import cv2
import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import timm
from PIL import Image

from fairderm.data.images import read_square
from fairderm.data.phantoms import PhantomConfig, draw_phantoms
from fairderm.duplicates import detection, embeddings
from fairderm.duplicates.detection import BACKBONE, find_duplicate_pairs
from fairderm.duplicates.keypoints import MIRROR_PERMUTATION, extract_keypoints
from fairderm.duplicates.links import MAX_WEAKLY_LINKED_CLUSTERS, select_links
from fairderm.duplicates.verification import Evidence
from fairderm.errors import InputError
from fairderm.storage import compute_hash


def detect_pairs(images, **options):
    """Squeeze `images` to squares of the first one's height, and return their pairs as lists."""
    size = len(images[0])
    squares = [cv2.resize(image, (size, size), interpolation=cv2.INTER_CUBIC) for image in images]
    aspects = np.array([image.shape[1] / image.shape[0] for image in images])
    keys = list(map(compute_hash, images))
    return find_duplicate_pairs(squares, aspects, keys, pretrained=False, **options).tolist()


def compress_image(image, quality=70):
    return cv2.imdecode(cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, quality])[1], 1)


def draw_watermark(image, baselines=(150,)):
    image = image.copy()
    for baseline in baselines:
        cv2.putText(image, "skin-atlas.org", (4, baseline), 0, 0.65, (250, 250, 250), 2)
    return image


def draw_ruler(image):
    image = image.copy()
    image[10:150, 4:36] = 235
    for index, y in enumerate(range(22, 150, 18)):
        cv2.line(image, (4, y), (16, y), (20, 20, 20))
        cv2.putText(image, str(index), (20, y + 4), 0, 0.5, (20, 20, 20))
    return image


def draw_rim_and_dust(image):
    mask = cv2.circle(np.zeros(image.shape), (80, 80), 74, (1, 1, 1), -1)
    for position in np.random.default_rng(0).integers(30, 130, (20, 2)).tolist():
        cv2.circle(mask, position, 2, (0.4, 0.4, 0.4), -1)
    return (image * mask).astype(np.uint8)


EDITS = {
    "resaved": lambda image: image,
    "downscaled": lambda image: cv2.resize(image, (100, 100), interpolation=cv2.INTER_AREA),
    "mirrored": np.fliplr,
    "transposed": lambda image: image.transpose(1, 0, 2),
    "right_angle": np.rot90,
    "any_angle": lambda image: np.asarray(Image.fromarray(image).rotate(37, Image.BICUBIC)),
    "cropped": lambda image: image[10:110, 20:],
    "brightened": lambda image: (255 * (image / 255) ** 0.6).astype(np.uint8),
    "watermarked": draw_watermark,
}
OVERLAYS = {
    "watermark": draw_watermark,
    "ruler": draw_ruler,
    "ruler_and_watermark": lambda image: draw_ruler(draw_watermark(image)),
    "rim_and_dust": draw_rim_and_dust,
}


def test_mirror_permutation_gives_descriptors_of_mirrored_image(draw_skin):
    grayscale = draw_skin(0)[..., 0]
    keypoints, expected = extract_keypoints(grayscale), extract_keypoints(grayscale[::-1])
    differences = keypoints.descriptors[:20, None, MIRROR_PERMUTATION] - (
        expected.descriptors.astype(float)
    )
    assert np.median(np.abs(differences).mean(axis=2).min(axis=1)) < 2


@pytest.mark.parametrize("edit", EDITS)
def test_copy_joins_only_its_original(edit, draw_skin):
    images = [draw_skin(seed) for seed in range(3)]
    assert detect_pairs([*images, compress_image(EDITS[edit](images[1]))]) == [[1, 3]]


@pytest.mark.parametrize("overlay", OVERLAYS)
def test_overlay_neither_links_images_nor_hides_a_copy(overlay, draw_skin):
    images = [draw_skin(seed) for seed in range(4)]
    images.append(np.rot90(images[0]))
    assert detect_pairs([OVERLAYS[overlay](image.copy()) for image in images]) == [[0, 4]]


def test_opaque_watermark_over_entire_frame_does_not_link_images(draw_skin):
    images = [*map(draw_skin, range(4)), np.rot90(draw_skin(4))]
    assert detect_pairs([draw_watermark(image, range(25, 160, 40)) for image in images]) == []


def test_smooth_textures_are_not_linked():
    grids = np.random.default_rng(0).integers(40, 220, (12, 12, 12, 3), np.uint8)
    images = [cv2.resize(grid, (160, 160), interpolation=cv2.INTER_CUBIC) for grid in grids]
    assert detect_pairs([*images, np.fliplr(images[5])]) == [[5, 12]]


@pytest.mark.slow
@pytest.mark.parametrize(("count", "size"), [(300, 64), (100, 32)])
def test_phantoms_are_not_linked(count, size, tmp_path):
    draw_phantoms(PhantomConfig(count=count, size=size), tmp_path)
    names = pd.read_csv(tmp_path / "labels.csv").drop_duplicates("lesion")["image"]
    images = [read_square(tmp_path / "images" / f"{name}.jpg", size)[0] for name in names]
    assert detect_pairs(images) == []


def test_result_does_not_depend_on_row_order(draw_skin):
    images = [draw_skin(0), draw_skin(1), np.fliplr(draw_skin(0)), draw_skin(2)]
    assert detect_pairs(images) == [[0, 2]]
    assert detect_pairs(images[::-1]) == [[1, 3]]


def test_blank_images_are_linked_only_by_equal_keys():
    black, white = (np.full((32, 32, 3), level, np.uint8) for level in (0, 255))
    assert detect_pairs([black, white, black]) == [[0, 2]]


@pytest.mark.parametrize("image_count", [0, 1])
def test_fewer_than_two_images_give_no_pairs(image_count):
    images = np.zeros((image_count, 32, 32, 3), np.uint8)
    assert find_duplicate_pairs(images, np.ones(image_count), "a"[:image_count]).shape == (0, 2)


def test_unequal_lengths_are_rejected():
    with pytest.raises(InputError, match="lengths 2, 2 and 1"):
        find_duplicate_pairs(np.zeros((2, 32, 32, 3), np.uint8), np.ones(2), ["a"])


def test_growth_processes_only_new_images_and_keeps_links(draw_skin, tmp_path, monkeypatch):
    images = [draw_skin(0), np.fliplr(draw_skin(0))]
    assert detect_pairs(images, cache_directory=tmp_path) == [[0, 1]]
    processed_images = []

    def record_extraction(grayscale):
        processed_images.append(grayscale)
        return extract_keypoints(grayscale)

    monkeypatch.setattr(detection, "extract_keypoints", record_extraction)
    monkeypatch.setattr(detection, "find_keypoint_candidates", lambda *arguments: set())
    assert detect_pairs([draw_skin(1), *images], cache_directory=tmp_path) == [[1, 2]]
    assert len(processed_images) == 1
    assert detect_pairs([draw_skin(1), images[0]], cache_directory=tmp_path) == []


def test_corrupt_cache_is_named(draw_skin, tmp_path):
    images = [draw_skin(0, 48), draw_skin(1, 48)]
    detect_pairs(images, cache_directory=tmp_path)
    next(tmp_path.glob("*.sqlite")).write_text("This is not a database.")
    with pytest.raises(InputError, match=r"\.sqlite cannot be opened .* Delete it"):
        detect_pairs(images, cache_directory=tmp_path)


def test_embeddings_alone_propose_a_copy(draw_skin, tmp_path, monkeypatch):
    weights_path = tmp_path / "weights.safetensors"
    safetensors.torch.save_file(timm.create_model(BACKBONE).state_dict(), weights_path)
    monkeypatch.setattr(detection, "find_keypoint_candidates", lambda *arguments: set())
    images = [draw_skin(seed, 112) for seed in range(12)]
    assert detect_pairs([*images, np.rot90(images[3], 2)], weights=str(weights_path)) == [[3, 12]]


def test_download_error_says_how_to_continue(monkeypatch):
    def fail_download(architecture):
        raise InputError("The weights could not be downloaded.")

    monkeypatch.setattr(embeddings, "create_backbone", fail_download)
    with pytest.raises(InputError, match=r"could not be downloaded.*--no-pretrained"):
        find_duplicate_pairs(np.zeros((2, 32, 32, 3), np.uint8), np.ones(2), ["a", "b"])


@pytest.mark.parametrize("is_too_long", [False, True])
def test_long_chain_of_weak_pairs_is_dropped(is_too_long):
    length = MAX_WEAKLY_LINKED_CLUSTERS + is_too_long
    chain = [(index, index + 1) for index in range(1, length)]
    verdicts = dict.fromkeys(chain, Evidence.WEAK)
    verdicts |= {(0, 1): Evidence.STRONG, (30, 31): Evidence.WEAK, (31, 32): Evidence.NONE}
    expected = {(0, 1), (30, 31), *([] if is_too_long else chain)}
    assert set(select_links(verdicts, 40)) == expected


@pytest.mark.slow
def test_repeated_dermoscopy_is_found_without_ids(real_data):
    table = pd.read_csv(real_data / "isic2019" / "ISIC_2019_Training_Metadata.csv")
    table = table[table["lesion_id"].str.startswith("HAM_", na=False)]
    table = table[table.groupby("lesion_id").transform("size") == 2].sort_values("lesion_id")[:40]
    directory = real_data / "isic2019" / "ISIC_2019_Training_Input"
    decoded = [read_square(directory / f"{name}.jpg", 224) for name in table["image"]]
    images, aspects = zip(*decoded, strict=True)
    pairs = find_duplicate_pairs(images, aspects, table["image"], pretrained=False)
    lesions = table["lesion_id"].to_numpy()[pairs]
    assert (lesions[:, 0] == lesions[:, 1]).all()
    assert len(pairs) >= 13
