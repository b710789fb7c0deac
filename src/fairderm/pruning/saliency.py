"""Weight saliencies: the estimated effect of zeroing each weight on the loss and on the gap."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor, nn

from fairderm.pruning.curvature import gauss_newton_diagonal
from fairderm.pruning.gaps import Gaps, measure_gaps
from fairderm.pruning.samples import PruningSamples

CURVATURE_SAMPLES_PER_GROUP = 512
# The bisection covers the logarithm of the Lagrange multiplier's initial estimate, ± this value.
LOG_MULTIPLIER_RANGE = 12.0
BISECTION_STEPS = 14
# Each bisection step estimates the pruning threshold from about this many saliencies.
QUANTILE_SAMPLE_SIZE = 100_000


@dataclass
class Saliencies:
    """Computes each rule's saliency for one model, and caches the curvature and the gaps.

    A saliency is a flat tensor in the order of `weights`. `Pruner` documents the fields.
    """

    model: nn.Module
    samples: PruningSamples
    positive_rate: float | None
    seed: int
    bf16: bool

    @property
    def weight_names(self) -> list[str]:
        """The parameter names of the prunable weights."""
        return list(self._group_curvatures[0])

    @cached_property
    def weights(self) -> Tensor:
        """All prunable weights, flattened and concatenated."""
        return _flatten_tensors(map(self.model.get_parameter, self.weight_names))

    @cached_property
    def gaps(self) -> Gaps:
        """The smoothed recall gaps on `samples`."""
        return measure_gaps(
            self.model, self.weight_names, self.samples, self.positive_rate, self.bf16
        )

    def compute_published_saliency(self, beta: float) -> Tensor:
        """Return FairPrune's ½θ²(h⁰ − βh¹), where β is `beta`."""
        unprivileged, privileged = (
            _flatten_tensors(curvature.values()) for curvature in self._group_curvatures
        )
        return self.weights.square() * (unprivileged - beta * privileged) / 2

    def compute_obd_saliency(self) -> Tensor:
        """Return Optimal Brain Damage's ½θ²h."""
        return self.weights.square() * _flatten_tensors(self._pool_curvatures()) / 2

    def sample_random_saliency(self) -> Tensor:
        """Return uniform noise from `seed`."""
        generator = torch.Generator().manual_seed(self.seed)
        return torch.rand(len(self.weights), generator=generator).to(self.weights.device)

    def compute_gap_saliency(self, target_gaps: Tensor, zero_count: int) -> Tensor:
        """Return each weight's loss increase minus λ times its gap reduction.

        Args:
            target_gaps: Each class's gap after pruning, to first order. It determines λ.
            zero_count: Number of weights that will be zeroed.
        """
        # Without damping, noise in the gradient would select weights with near-zero curvature.
        damped_curvature = _flatten_tensors(
            curvature + curvature.mean() for curvature in self._pool_curvatures()
        )
        loss_increase = self.weights.square() * damped_curvature / 2
        gap_reduction = self.weights * _flatten_tensors(self.gaps.gradients.values())
        if not gap_reduction.any():
            return loss_increase
        target_reduction = self.gaps.class_weights @ (self.gaps.by_class - target_gaps)
        multiplier = _solve_lagrange_multiplier(
            loss_increase, gap_reduction, target_reduction, zero_count
        )
        return loss_increase - multiplier * gap_reduction

    @cached_property
    def _group_curvatures(self) -> list[dict[str, Tensor]]:
        return [
            gauss_newton_diagonal(
                self.model,
                self.samples.sample_group_inputs(group, CURVATURE_SAMPLES_PER_GROUP, self.seed),
                seed=self.seed,
            )
            for group in (0, 1)
        ]

    def _pool_curvatures(self) -> list[Tensor]:
        """Return each layer's curvature, averaged over the groups in proportion to their sizes."""
        unprivileged, privileged = self._group_curvatures
        fraction = self.samples.group_sizes[1] / sum(self.samples.group_sizes)
        return [unprivileged[name].lerp(privileged[name], fraction) for name in self.weight_names]


def _solve_lagrange_multiplier(
    loss_increase: Tensor, gap_reduction: Tensor, target_reduction: Tensor, zero_count: int
) -> Tensor:
    """Bisect for the λ at which the `zero_count` least salient weights give `target_reduction`."""
    initial_estimate = loss_increase.sum() / gap_reduction.abs().sum()
    weight_count = len(loss_increase)
    # The stride is coprime to 2 and 3, so that it visits every channel and kernel position.
    stride = weight_count // QUANTILE_SAMPLE_SIZE // 6 * 6 + 1
    low, high = -LOG_MULTIPLIER_RANGE, LOG_MULTIPLIER_RANGE
    for _ in range(BISECTION_STEPS):
        middle = (low + high) / 2
        saliency = loss_increase - initial_estimate * math.exp(middle) * gap_reduction
        is_pruned = saliency <= saliency[::stride].quantile(zero_count / weight_count)
        reduction = (gap_reduction * is_pruned).sum()
        low, high = (middle, high) if reduction < target_reduction else (low, middle)
    return initial_estimate * math.exp(low)


def _flatten_tensors(tensors: Iterable[Tensor]) -> Tensor:
    return torch.cat([tensor.detach().flatten() for tensor in tensors])
