"""Differentiable surrogates of the recall gap between two groups, for pruning and its search."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from fairderm.errors import InputError
from fairderm.pruning.curvature import use_evaluation_mode
from fairderm.pruning.samples import PruningSamples, count_group_sizes

DEFAULT_POSITIVE_RATE = 0.2
# The softmax temperature of a smoothed decision, in standard deviations of the label's log-odds.
RELATIVE_TEMPERATURE = 0.25


class Gaps(NamedTuple):
    """A model's smoothed recall gaps, and their gradient."""

    by_class: Tensor
    """Group 1's smoothed recall minus group 0's, or 0 for a class that is absent from a group."""
    class_weights: Tensor
    """The weight of each class's gap."""
    gradients: dict[str, Tensor]
    """The gradient of the gaps' weighted sum, by parameter name."""


class SmoothedScores(NamedTuple):
    """Low-variance surrogates of Eopp1 and of the groups' mean macro F1."""

    gap: float
    f1: float


def smoothed_scores(
    logits: Tensor,
    labels: Tensor,
    groups: Tensor,
    *,
    positive_share: float | None = DEFAULT_POSITIVE_RATE,
) -> SmoothedScores:
    """Compute scores for ranking pruning settings. They are not metrics to report.

    Decisions near the boundary count fractionally, and each class's gap is weighted by the inverse
    of its standard error.

    Args:
        logits: N x classes.
        labels: N class indices.
        groups: N values, each 0 or 1.
        positive_share: With two classes, the fraction of samples that is predicted positive, or
            None to predict the more probable class.

    Returns:
        The smoothed gap and F1. The gap is NaN if no class occurs in both groups.

    Raises:
        InputError: `labels`, `groups` or `positive_share` is out of range.
    """
    count_group_sizes(groups)
    logits, labels = logits.float(), labels.long()
    if positive_share is not None and logits.shape[1] == 2:
        logits = _normalize_ranks(logits)
    decisions = _fit_smoothed_decision(logits, labels, positive_share)(logits)
    one_hot = functional.one_hot(labels, logits.shape[1]).to(logits)
    counts, true_positives, predicted_positives = (
        _sum_by_group(values, groups) for values in (one_hot, one_hot * decisions, decisions)
    )
    gaps, inverse_variances = _compute_recall_gaps(true_positives, counts)
    mean_gap = gaps.abs() @ inverse_variances.sqrt() / inverse_variances.sqrt().sum()
    f1_scores = 2 * true_positives / (counts + predicted_positives)
    mean_f1 = f1_scores.masked_fill(counts == 0, torch.nan).nanmean(0).mean()
    return SmoothedScores(mean_gap.item(), mean_f1.item())


def _normalize_ranks(logits: Tensor) -> Tensor:
    """Replace the log-odds of N x 2 `logits` with normal quantiles of the same rank.

    Only the rank determines a prediction. Pruning also compresses the log-odds, and smoothing their
    values would score that as an improvement.
    """
    _, ranks, tie_counts = logits.diff().unique(return_inverse=True, return_counts=True)
    quantiles = (tie_counts.cumsum(0) - tie_counts / 2) / len(logits)
    return functional.pad(torch.special.ndtri(quantiles)[ranks], (1, 0))


def measure_gaps(
    model: nn.Module,
    weight_names: Iterable[str],
    samples: PruningSamples,
    positive_rate: float | None,
    bf16: bool,
) -> Gaps:
    """Compute the smoothed recall gaps of `model`, and the gradient of their weighted sum.

    Args:
        model: The classifier. It is not modified.
        weight_names: The parameters to differentiate with respect to.
        samples: The training data. It is iterated twice, and its order may differ each time.
        positive_rate: As `positive_share` in `smoothed_scores`.
        bf16: Run `model` under bf16 autocast.

    Raises:
        InputError: A label or `positive_rate` is out of range.
    """
    weights = {name: model.get_parameter(name).detach().requires_grad_() for name in weight_names}
    gradients = {name: torch.zeros_like(weight) for name, weight in weights.items()}

    def compute_logits(inputs: Tensor) -> Tensor:
        with torch.autocast(inputs.device.type, torch.bfloat16, enabled=bf16):
            return torch.func.functional_call(model, weights, inputs).float()

    with use_evaluation_mode(model), torch.no_grad():
        outputs = [(compute_logits(inputs), labels, groups) for inputs, labels, groups in samples]
        logits, labels, groups = map(torch.cat, zip(*outputs, strict=True))
        compute_decisions = _fit_smoothed_decision(logits, labels, positive_rate)
        one_hot = functional.one_hot(labels, logits.shape[1]).to(logits)
        correct = one_hot * compute_decisions(logits)
        counts, true_positives, density = (
            _sum_by_group(values, groups) for values in (one_hot, correct, correct * (1 - correct))
        )
        gaps, inverse_variances = _compute_recall_gaps(true_positives, counts)
        class_weights = gaps * inverse_variances
        coefficients = class_weights[:, None] * counts.new_tensor([-1, 1]) / counts.clamp_min(1)
        # Center them, so that shifting a whole class across the boundary has zero gradient.
        coefficients -= ((coefficients * density).sum(1) / density.sum(1)).nan_to_num()[:, None]
        with torch.enable_grad():
            for inputs, labels, groups in samples:
                decisions = compute_decisions(compute_logits(inputs))
                correct = decisions.gather(1, labels[:, None])[:, 0]
                objective = coefficients[labels, groups] @ correct
                batch_gradients = torch.autograd.grad(objective, list(weights.values()))
                for total, gradient in zip(gradients.values(), batch_gradients, strict=True):
                    total += gradient
    return Gaps(gaps, class_weights, gradients)


def _fit_smoothed_decision(
    logits: Tensor, labels: Tensor, positive_rate: float | None
) -> Callable[[Tensor], Tensor]:
    """Fit a function from logits to soft one-hot predictions, invariant to the logits' scale."""
    if positive_rate is not None and not 0 < positive_rate < 1:
        raise InputError(f"positive_share={positive_rate} is out of range. Use 0 < value < 1.")
    if labels.min() < 0 or labels.max() >= logits.shape[1]:
        raise InputError(
            f"labels range from {labels.min()} to {labels.max()}, but the model has "
            f"{logits.shape[1]} classes. Use class indices from 0, in the order of its logits."
        )
    offsets = torch.zeros_like(logits[0])
    if positive_rate is not None and len(offsets) == 2:
        offsets[1] = logits.diff().quantile(1 - positive_rate)
    shifted, label_indices = logits - offsets, labels[:, None]
    other_logits = shifted.scatter(1, label_indices, -torch.inf)
    log_odds = shifted.gather(1, label_indices)[:, 0] - other_logits.logsumexp(1)
    temperature = RELATIVE_TEMPERATURE * log_odds.std().clamp_min(1e-6)
    return lambda logits: ((logits - offsets) / temperature).softmax(1)


def _sum_by_group(values: Tensor, groups: Tensor) -> Tensor:
    """Sum samples x classes `values` into classes x groups."""
    return values.T @ functional.one_hot(groups.long(), 2).to(values)


def _compute_recall_gaps(true_positives: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    """Return each class's gap and its relative inverse variance, which is low for rare classes."""
    return (true_positives / counts).diff()[:, 0].nan_to_num(), 1 / counts.reciprocal().sum(1)
