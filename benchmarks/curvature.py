"""Time the Gauss-Newton diagonal against BackPACK's sampled one, on the same ResNet-18.

uv run --group benchmarks python benchmarks/curvature.py --json
"""

import argparse
import copy
import json
import statistics

import torch
import torchvision
from backpack import backpack, extend
from backpack.extensions import DiagGGNMC
from comparison import compare_durations

from fairderm.pruning.curvature import gauss_newton_diagonal
from fairderm.vision.speedups import describe_device, select_device


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--images", type=int, default=32)
    parser.add_argument("--size", type=int, default=112)
    parser.add_argument("--classes", type=int, default=8)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    device = select_device()
    # BackPACK can convert torchvision's skip connections, but not timm's.
    model = torchvision.models.resnet18(num_classes=options.classes).to(device).eval()
    extended_model = extend(copy.deepcopy(model), use_converter=True)
    loss_function = extend(torch.nn.CrossEntropyLoss())
    images = torch.randn(options.images, 3, options.size, options.size, device=device)
    labels = torch.randint(options.classes, (options.images,), device=device)

    def run_reference():
        with backpack(DiagGGNMC()):
            loss_function(extended_model(images), labels).backward()

    def run_fairderm():
        gauss_newton_diagonal(model, [images])

    seconds, reference_seconds, speedups = compare_durations(
        run_fairderm, run_reference, options.repeats
    )
    result = {
        "hardware": describe_device(device),
        "precision": "fp32",
        "images_per_second": options.images / seconds,
        "backpack_images_per_second": options.images / reference_seconds,
        "curvature_ratio": statistics.median(speedups),
        "ratio_range": [min(speedups), max(speedups)],
    }
    print(json.dumps(result, indent=None if options.json else 2))


if __name__ == "__main__":
    main()
