import pytest
import torch

from fairderm.vision.architecture import Architecture
from fairderm.vision.backbones import create_backbone
from fairderm.vision.networks import Encoder


@pytest.mark.parametrize("backbone", ["test_resnet", "test_vit"])
def test_untrained_encoder_uses_seed_zero_and_preserves_random_state(backbone):
    architecture = Architecture(backbone, 32, pretrained=False, frozen=True)
    torch.manual_seed(0)
    expected = create_backbone(architecture).state_dict()

    torch.manual_seed(1)
    random_state = torch.get_rng_state()
    actual = Encoder(architecture).body.backbone.state_dict()

    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random_state)
