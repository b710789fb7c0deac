"""The scope check of a study's release model, on corrupted and non-skin images.

Example: python benchmarks/release.py my-study --images 40
"""

import argparse
import json
from pathlib import Path

import matplotlib.cbook
import numpy as np
import pandas as pd
from PIL import Image, ImageEnhance, ImageFilter
from sklearn.datasets import load_sample_images

from fairderm import open_model
from fairderm.study.study import Study

CORRUPTIONS = {
    "blurred": lambda image: image.filter(ImageFilter.GaussianBlur(3)),
    "dark": lambda image: ImageEnhance.Brightness(image).enhance(0.3),
    "overexposed": lambda image: ImageEnhance.Brightness(image).enhance(2),
    "colour_swapped": lambda image: Image.merge("RGB", image.split()[::-1]),
}


def crop_non_skin_images(count, size):
    """Return random crops of the photographs that scikit-learn and Matplotlib include."""
    photographs = [Image.fromarray(pixels) for pixels in load_sample_images().images]
    photographs.append(Image.open(matplotlib.cbook.get_sample_data("grace_hopper.jpg", False)))
    rng, crops = np.random.default_rng(0), []
    for index in range(count):
        photograph = photographs[index % len(photographs)]
        side = int(rng.integers(200, min(photograph.size)))
        left, top = rng.integers(np.array(photograph.size) - side).tolist()
        crops.append(photograph.crop((left, top, left + side, top + side)).resize((size, size)))
    return crops


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", type=Study)
    parser.add_argument("--images", type=int, default=40, help="Images of each kind.")
    options = parser.parse_args()
    directory, store = Path(options.study.outputs, "release"), options.study.load_store("main")
    model, test = open_model(directory / "model"), pd.read_csv(directory / "release.csv")
    valid, excluded = test[test["label"].notna()], test[test["label"].isna()]
    names = valid["image"].sample(options.images, random_state=0)
    images = [
        Image.fromarray(store.images[row])
        for row in pd.Index(store.table["image"]).get_indexer(names)
    ]
    kinds = {name: list(map(corrupt, images)) for name, corrupt in CORRUPTIONS.items()}
    kinds["non_skin"] = crop_non_skin_images(options.images, model.run.image_size)

    statuses = {"valid": valid["status"].value_counts().to_dict()}
    for name, versions in kinds.items():
        answers = model.predict_pixels(np.stack(versions), np.ones(len(versions)))
        statuses[name] = answers["status"].value_counts().to_dict()
    predictions = excluded["prediction"].value_counts().to_dict()
    print(json.dumps({"statuses": statuses, "excluded_diagnoses": predictions}, indent=1))


if __name__ == "__main__":
    main()
