"""Measure training and test-time augmentation throughput against the baseline loop.

Example: python benchmarks/speed.py --json --images ISIC_2019_Training_Input
"""

import argparse
import json
import multiprocessing
import os
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

import baseline
import numpy as np
import pandas as pd
import torch
from PIL import Image

from fairderm.data.images import find_images, read_square
from fairderm.methods._base import Samples
from fairderm.training.config import DeviceConfig, TrainingConfig
from fairderm.training.spec import InputArray, RunSpec
from fairderm.training.trainer import Trainer
from fairderm.vision.architecture import Architecture
from fairderm.vision.scorer import Scorer
from fairderm.vision.speedups import describe_device, select_device

VIEW_COUNT = 50
REPEAT_COUNT = 3


def write_synthetic_jpegs(directory):
    """Write 64 noise images of HAM10000's size to `directory`, and return their paths."""
    rng = np.random.default_rng(0)
    for index in range(64):
        coarse_image = Image.fromarray(rng.integers(60, 200, (9, 12, 3), np.uint8))
        fine_noise = rng.integers(0, 8, (450, 600, 3), np.uint8)
        pixels = np.asarray(coarse_image.resize((600, 450))) + fine_noise
        Image.fromarray(pixels).save(directory / f"{index}.jpg", quality=90)
    return find_images([directory])


def measure_rates(function, item_count):
    """Time `function(repeat_index)`, which processes `item_count` items.

    Returns:
        The items per second of each repeat, and the seconds of a first call that warms up and
        compiles.
    """
    durations = []
    for repeat_index in range(REPEAT_COUNT + 1):
        start = time.perf_counter()
        function(repeat_index)
        durations.append(time.perf_counter() - start)
    return [item_count / seconds for seconds in durations[1:]], durations[0]


def measure_fairderm(image_paths, options, scratch_directory):
    """Return fairderm's training and augmentation rates, and its error relative to eager fp32."""
    device = select_device()
    is_gpu = device.type == "cuda"
    array_path = scratch_directory / "images.npy"
    np.save(array_path, np.stack([read_square(path, options.size)[0] for path in image_paths]))
    rng, sample_count = np.random.default_rng(0), options.batch * (50 if is_gpu else 2)
    confounders = pd.DataFrame(rng.random((sample_count, 7)))
    labels, groups = rng.integers(2, size=(2, sample_count))
    samples = Samples(np.arange(sample_count) % len(image_paths), labels, confounders, groups)
    spec = RunSpec(
        "erm",
        Architecture(options.backbone, options.size, pretrained=False),
        TrainingConfig(optimizer="sgd", lr=1e-3, weight_decay=1e-3, batch=options.batch),
        ("benign", "melanoma"),
        InputArray(array_path, "", options.size),
        samples,
        samples,
    )
    results = {"hardware": describe_device(device), "methods": {}, "first_epoch_seconds": {}}
    for method in options.methods:
        trainer = Trainer(replace(spec, method=method), DeviceConfig(compile=is_gpu))
        rates, first_epoch_seconds = measure_rates(trainer.train_epoch, sample_count)
        results["methods"][method] = rates
        results["first_epoch_seconds"][method] = first_epoch_seconds

    network, inputs = trainer.network, trainer.inputs
    scorer, rows = Scorer(network, device, compile=is_gpu), samples.rows[: 1000 if is_gpu else 4]
    results["tta"], _ = measure_rates(
        lambda _: scorer.predict_probabilities(inputs, rows, VIEW_COUNT), len(rows) * VIEW_COUNT
    )
    torch.backends.cudnn.allow_tf32 = False
    with torch.no_grad():
        images = inputs.fetch_rows(inputs.to_row_indices(rows[:16]))
        transforms = inputs.get_view_transforms(1).expand(len(images), -1)
        expected = (
            network(inputs.render_inputs(network, images, transforms)).softmax(1).cpu().numpy()
        )
    actual = scorer.predict_probabilities(inputs, rows[:16])
    results["largest_difference_from_fp32"] = float(abs(actual - expected).max())
    return results


def measure_baseline(image_paths, options, device, worker_count):
    """Return the baseline's training images per second and augmented views per second."""
    multiprocessing.set_start_method("fork", force=True)
    settings = {
        "backbone": options.backbone,
        "size": options.size,
        "batch_size": options.batch,
        "worker_count": worker_count,
        "device": device,
        "step_count": max(32, 4 * worker_count) if device == "cuda" else 3,
    }
    return (
        baseline.measure_throughput(image_paths, **settings),
        baseline.measure_throughput(image_paths, **settings, view_count=VIEW_COUNT),
    )


def run_in_subprocess(function, *arguments):
    """Call `function` in a new process, which isolates its allocator and backend settings."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=Path, help="A directory of JPEGs. Default: synthetic.")
    parser.add_argument("--backbone", default="resnet50")
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--batch", type=int, default=128 if device == "cuda" else 32)
    parser.add_argument("--methods", nargs="+", default=["erm"], help="The ratios use the first.")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as temporary_directory:
        scratch_directory = Path(temporary_directory)
        if options.images:
            image_paths = find_images([options.images])[:2048]
        else:
            image_paths = write_synthetic_jpegs(scratch_directory)
        results = run_in_subprocess(measure_fairderm, image_paths, options, scratch_directory)
        train_rate = statistics.median(results["methods"][options.methods[0]])
        tta_rate = statistics.median(results["tta"])
        results |= {"train_rate": train_rate, "tta_rate": tta_rate}
        for suffix, worker_count in (("", 4), ("_all_cores", len(os.sched_getaffinity(0)))):
            baseline_train_rate, baseline_tta_rate = run_in_subprocess(
                measure_baseline, image_paths, options, device, worker_count
            )
            results[f"baseline{suffix}"] = {
                "workers": worker_count,
                "train": baseline_train_rate,
                "tta": baseline_tta_rate,
            }
            results[f"train_ratio{suffix}"] = train_rate / baseline_train_rate
            results[f"tta_ratio{suffix}"] = tta_rate / baseline_tta_rate
    results |= {"backbone": options.backbone, "size": options.size, "batch": options.batch}
    lines = [f"{key}: {value}" for key, value in results.items()]
    print(json.dumps(results) if options.json else "\n".join(lines))


if __name__ == "__main__":
    main()
