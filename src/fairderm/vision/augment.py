"""Application of a batch's transforms in a single resampling pass."""

import torch
from torch import Tensor
from torch.nn import functional


def warp_images(images: Tensor, transforms: Tensor, size: int) -> Tensor:
    """Apply each transform's crop, flips and rotation.

    Args:
        images: N x C x H x W floats.
        transforms: N x 18, as `Augmentation.sample_transforms` returns them.
        size: Side length of the result, in pixels.

    Returns:
        N x C x `size` x `size` floats.
    """
    coordinates = (torch.arange(size, device=transforms.device) * 2 + 1) / size - 1
    warps = transforms[:, :6].view(-1, 2, 3, 1, 1)
    grid = (warps[:, :, 0] * coordinates + warps[:, :, 2]) + warps[:, :, 1] * coordinates[:, None]
    # Zero padding would add dark corners, which are one of the studied artifacts.
    return functional.grid_sample(
        images, grid.permute(0, 2, 3, 1), padding_mode="reflection", align_corners=False
    )


def render_images(
    images: Tensor,
    transforms: Tensor,
    size: int,
    mean: Tensor,
    std: Tensor,
    *,
    antialias: bool = False,
) -> Tensor:
    """Augment and normalize stored images.

    Args:
        images: N x H x W x 3 uint8 RGB.
        transforms: N x 18, as `Augmentation.sample_transforms` returns them.
        size: Side length of the result, in pixels.
        mean: 3 x 1 x 1 channel means, for pixels in [0, 1].
        std: 3 x 1 x 1 channel standard deviations, for pixels in [0, 1].
        antialias: Downscale larger images with a low-pass filter first. The warp reads four pixels
            for each output pixel, so on its own it skips thin lines such as hairs.

    Returns:
        N x 3 x `size` x `size` floats, in channels-last memory format.
    """
    planes = images.permute(0, 3, 1, 2).to(torch.float32, memory_format=torch.contiguous_format)
    if antialias and size < max(planes.shape[2:]):
        planes = functional.interpolate(planes, (size, size), mode="bilinear", antialias=True)
    planes = warp_images(planes, transforms, size)
    color = transforms[:, 6:].view(-1, 3, 4, 1, 1)
    output = torch.addcmul(color[:, :, 3] * 255, color[:, :, 0], planes[:, 0:1])
    output.addcmul_(color[:, :, 1], planes[:, 1:2]).addcmul_(color[:, :, 2], planes[:, 2:3])
    output.clamp_(0, 255).sub_(mean * 255).div_(std * 255)
    return output.contiguous(memory_format=torch.channels_last)
