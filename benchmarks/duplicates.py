"""Measure near-duplicate detection on real images, with their ids hidden.

python benchmarks/duplicates.py lesions ~/datasets/isic2019 --lesion-prefix HAM_
python benchmarks/duplicates.py copies ~/datasets/isic2019 --images 100
python benchmarks/duplicates.py overlays ~/datasets/pad-ufes-20 --images 300
"""

import argparse
import io
import json
import resource
import time
import zlib
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image, ImageDraw, ImageFont, ImageOps
from sklearn.metrics import pair_confusion_matrix

from fairderm.data.images import read_image, read_square
from fairderm.data.layouts import read_dataset
from fairderm.duplicates.detection import find_duplicate_pairs
from fairderm.duplicates.keypoints import MAX_SIDE
from fairderm.duplicates.links import label_clusters
from fairderm.storage import compute_hash


def crop_randomly(image, rng):
    width, height = (rng.uniform(0.55, 0.95, 2) * image.size).astype(int)
    left, top = rng.integers(image.width - width), rng.integers(image.height - height)
    return Image.fromarray(np.asarray(image)[top : top + height, left : left + width])


def rotate_randomly(image, rng):
    return image.rotate(rng.uniform(0, 360), Image.Resampling.BILINEAR, expand=rng.random() < 0.5)


def draw_watermark(image, rng):
    font = ImageFont.load_default(image.height // 10)
    position = image.width / 2, image.height * 0.98
    ImageDraw.Draw(image).text(position, "skin-atlas.example", "white", font, "md", stroke_width=1)
    return image


def draw_tiled_watermark(image, rng):
    font, canvas = ImageFont.load_default(image.height // 10), ImageDraw.Draw(image, "RGBA")
    for top in range(0, image.height, image.height // 5):
        canvas.text((-top / 3, top), "(c) Skin Atlas " * 3, (255, 255, 255, 128), font)
    return image


def draw_ruler(image, rng):
    ruler = Image.new("RGBA", (200, 44), "whitesmoke")
    canvas = ImageDraw.Draw(ruler)
    for index, x in enumerate(range(5, 200, 5)):
        canvas.line((x, 0, x, 10 if index % 5 else 20), "black")
        if index % 5 == 0:
            canvas.text((x, 22), str(index // 5), "black", font_size=16)
    ruler = ImageOps.scale(ruler, min(image.size) / 250)
    ruler = ruler.rotate(
        rng.uniform(0, 360) * (rng.random() < 0.5), Image.Resampling.BILINEAR, True
    )
    image.paste(ruler, (0, 0), ruler)
    return image


def draw_rim_and_dust(image, rng):
    mask = Image.new("L", image.size)
    ImageDraw.Draw(mask).circle((image.width / 2, image.height / 2), 0.47 * min(image.size), 255)
    for position in np.random.default_rng(0).uniform(0.2, 0.8, (25, 2)) * image.size:
        ImageDraw.Draw(mask).circle(tuple(position), min(image.size) / 100, 100)
    return Image.composite(image, Image.new("RGB", image.size), mask)


COPIES = {
    "resaved": lambda image, rng: ImageOps.scale(image, rng.uniform(0.5, 1)),
    "mirrored": lambda image, rng: ImageOps.mirror(image),
    "right_angle": lambda image, rng: image.rotate(90 * int(rng.integers(1, 4)), expand=True),
    "any_angle": rotate_randomly,
    "cropped": crop_randomly,
    "cropped_watermarked": lambda image, rng: draw_watermark(crop_randomly(image, rng), rng),
}
OVERLAYS = {
    "watermark": draw_watermark,
    "tiled_watermark": draw_tiled_watermark,
    "ruler": draw_ruler,
    "watermark_and_ruler": lambda image, rng: draw_watermark(draw_ruler(image, rng), rng),
    "rim_and_dust": draw_rim_and_dust,
}


def encode_edited_image(path, edit_image, rng):
    """Return the image at `path` after `edit_image`, as a JPEG of quality 50 to 90."""
    buffer = io.BytesIO()
    image = edit_image(Image.fromarray(read_image(path)), rng)
    image.save(buffer, "JPEG", quality=int(rng.integers(50, 91)))
    return buffer.getvalue()


def detect_clusters(sources, options):
    """Return the cluster of each path or file content in `sources`, and the cost of detection."""
    images, aspects = zip(*(read_square(source, MAX_SIDE) for source in sources), strict=True)
    start = time.process_time()
    pairs = find_duplicate_pairs(
        images,
        np.array(aspects),
        list(map(compute_hash, images)),
        cache_directory=options.cache,
        pretrained=not options.no_pretrained,
    )
    clusters = label_clusters(pairs, len(images))
    return clusters, {
        "images": len(images),
        "largest_cluster": int(np.bincount(clusters).max()),
        "cpu_seconds_per_image": (time.process_time() - start) / len(images),
        "peak_megabytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1000,
    }


def score_pairs(ids, clusters):
    """Return the recall and precision with which `clusters` pairs the images of equal `ids`."""
    (_, wrong), (missed, correct) = pair_confusion_matrix(ids, clusters) // 2
    return {
        "pairs": int(correct + missed),
        "wrong_pairs": int(wrong),
        "recall": correct / max(correct + missed, 1),
        "precision": correct / max(correct + wrong, 1),
    }


def measure_lesions(table, options):
    """Score all lesions, and those outside the sixth on which the thresholds were tuned."""
    clusters, cost = detect_clusters(table["path"], options)
    lesions = table["lesion"].to_numpy(str)
    is_held_out = np.array([zlib.crc32(lesion.encode()) % 6 != 0 for lesion in lesions])
    held_out_scores = score_pairs(lesions[is_held_out], clusters[is_held_out])
    return cost | score_pairs(lesions, clusters) | {"held_out": held_out_scores}


def measure_copies(table, options):
    """Give each image one copy, so that no copy can join its original through another."""
    rng, kinds = np.random.default_rng(0), np.resize(list(COPIES), len(table))
    copies = [
        encode_edited_image(path, COPIES[kind], rng)
        for path, kind in zip(table["path"], kinds, strict=True)
    ]
    clusters, cost = detect_clusters([*table["path"], *copies], options)
    is_joined = pd.Series(clusters[: len(table)] == clusters[len(table) :])
    return cost | {"joined": is_joined.mean(), "by_kind": is_joined.groupby(kinds).mean().to_dict()}


def measure_overlays(table, options):
    """Draw the overlays on images of different patients, and count the pairs that they link."""
    table = table[~table["patient"].fillna(table["lesion"]).duplicated()]
    rng, kinds = np.random.default_rng(0), np.resize(list(OVERLAYS), len(table))
    sources = [
        encode_edited_image(path, OVERLAYS[kind], rng)
        for path, kind in zip(table["path"], kinds, strict=True)
    ]
    clusters, cost = detect_clusters(sources, options)
    is_linked = pd.Series(clusters).duplicated(keep=False)
    return cost | {"linked_images": is_linked.groupby(kinds).sum().to_dict()}


def main():
    measures = {"lesions": measure_lesions, "copies": measure_copies, "overlays": measure_overlays}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=measures)
    parser.add_argument("data", type=Path)
    parser.add_argument("--lesion-prefix", default="", help="Use only lesion ids with this prefix.")
    parser.add_argument("--images", type=int, help="Use a random sample of this size.")
    parser.add_argument("--cache", type=Path)
    parser.add_argument("--no-pretrained", action="store_true")
    options = parser.parse_args()
    table = read_dataset(options.data).table.dropna(subset=["path", "lesion"])
    table = table[table["lesion"].str.startswith(options.lesion_prefix)]
    table = table.sample(options.images or len(table), random_state=0)
    table["path"] = table["path"].map(Path)
    print(json.dumps(measures[options.measure](table, options), indent=1))


if __name__ == "__main__":
    main()
