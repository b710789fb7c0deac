"""Counterfactual tests: change real images, and measure how a model's answers change."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from tqdm import tqdm

from fairderm.metrics.auc import compute_auc, compute_auc_interval
from fairderm.shortcuts.drawing import OVERLAY_SAMPLERS, build_control, draw_artifact
from fairderm.shortcuts.effects import MIN_EFFECT, summarize_effect
from fairderm.shortcuts.lesions import estimate_lesion_mask, hide_lesion
from fairderm.shortcuts.perturbations import PERTURBATIONS

type ScoreFunction = Callable[[list[np.ndarray]], np.ndarray]
"""Maps N images, each H x W x 3 uint8 RGB, to N probabilities of the positive class."""

DEFAULT_IMAGE_COUNT = 120


@dataclass(frozen=True)
class Example:
    """The image whose probability a change moves most in the direction of its effect."""

    before: np.ndarray
    after: np.ndarray
    probabilities: tuple[float, float]


@dataclass(frozen=True)
class CounterfactualResults:
    summary: dict[str, Any]
    """JSON-able, and without images: `shortcuts`, `hidden_lesion`, `images` and `min_effect`."""
    examples: dict[str, Example]


def sample_rows(labels: np.ndarray, clusters: np.ndarray, count: int) -> np.ndarray:
    """Select up to `count` rows of different clusters, with the two classes as even as possible."""
    order = np.random.default_rng(0).permutation(len(labels))
    # Positives come first, so that a cluster with both classes contributes the rarer one.
    order = order[np.argsort(-labels[order], kind="stable")]
    order = order[np.sort(np.unique(clusters[order], return_index=True)[1])]
    is_positive = labels[order] == 1
    ranks = np.where(is_positive, is_positive.cumsum(), (~is_positive).cumsum())
    return np.sort(order[np.argsort(ranks, kind="stable")[:count]])


def run_counterfactual_tests(
    score_images: ScoreFunction,
    images: list[np.ndarray],
    labels: np.ndarray,
    threshold: float,
    masks: Sequence[np.ndarray | None] | None = None,
) -> CounterfactualResults:
    """Test a model with each artifact, each quality change, and with the lesion hidden.

    Args:
        score_images: The model. It is called 21 times, each time with N images.
        images: N images of different clusters, each H x W x 3 uint8 RGB.
        labels: N class indices, 0 or 1.
        threshold: The model's threshold.
        masks: Each image's H x W lesion mask. A missing one is estimated.

    Returns:
        The results. `shortcuts` lists the artifacts and then the quality changes, each with the
        flagged and the largest effects first.
    """
    lesion_masks = [
        estimate_lesion_mask(image) if mask is None else mask
        for image, mask in zip(images, masks or [None] * len(images), strict=True)
    ]
    pairs, rng = list(zip(images, lesion_masks, strict=True)), np.random.default_rng(0)
    test_count, shortcuts, examples = len(OVERLAY_SAMPLERS) + len(PERTURBATIONS), [], {}
    original = score_images(images)
    # Every quality change touches all pixels, so they share one control.
    global_control = score_images([build_control(image, ~image, rng) for image in images])

    names = [*OVERLAY_SAMPLERS, *PERTURBATIONS]
    for name in tqdm(names, "Shortcut tests", unit="test", delay=1, leave=False):
        if name in PERTURBATIONS:
            changed_images, control = list(map(PERTURBATIONS[name], images)), global_control
        else:
            changed_images = [draw_artifact(name, image, mask, rng) for image, mask in pairs]
            versions = zip(images, changed_images, strict=True)
            control = score_images([build_control(*version, rng) for version in versions])
        changed = score_images(changed_images)
        effect = summarize_effect(
            original=original,
            changed=changed,
            control=control,
            labels=labels,
            threshold=threshold,
            test_count=test_count,
        )
        kind = "quality" if name in PERTURBATIONS else "artifact"
        shortcuts.append({"name": name, "kind": kind} | effect)
        row = int(np.argmax((changed - original) * np.sign(effect["effect"])))
        examples[name] = Example(images[row], changed_images[row], (original[row], changed[row]))
    shortcuts.sort(key=lambda test: (test["kind"], not test["flagged"], -abs(test["effect"])))

    hidden = score_images([hide_lesion(image, mask) for image, mask in pairs])
    low, high = compute_auc_interval(labels, hidden, np.arange(len(labels)))
    summary = {
        "images": len(images),
        "min_effect": MIN_EFFECT,
        "shortcuts": shortcuts,
        "hidden_lesion": {
            "auc": {"value": compute_auc(labels, hidden), "low": low, "high": high},
            "visible_auc": compute_auc(labels, original),
        },
    }
    return CounterfactualResults(summary, examples)
