"""The base class of methods that remove the sensitive group from the features."""

from torch import Tensor, nn

from fairderm.methods._base import Method, Samples
from fairderm.vision.networks import Network


class Adversarial(Method):
    """Adds a linear adversary that predicts the group. `strength` weights its term in the loss."""

    needs_groups = True
    groups: Tensor

    def __init__(
        self, samples: Samples, outputs: int, *, sampler: str = "uniform", strength: float = 1.0
    ) -> None:
        super().__init__(samples, outputs, sampler=sampler)
        self.strength = strength

    def attach(self, network: Network) -> None:
        assert isinstance(network.head, nn.Linear)
        self.adversary = nn.Linear(network.head.in_features, int(self.groups.max()) + 1)
