"""Network inputs: stored images, or a frozen backbone's stored features."""

import functools
import warnings
from abc import ABC, abstractmethod
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fairderm.vision.augment import render_images
from fairderm.vision.networks import Network
from fairderm.vision.transforms import Augmentation

MAX_GPU_MEMORY_FRACTION = 0.3  # Of the free memory. The remainder is for the network.
COPY_CHUNK_ROWS = 1024


class Inputs(ABC):
    """An array with one entry per image, copied to the GPU if it fits and streamed otherwise.

    Args:
        array: The entries along the first axis. It may be a read-only memory map.
        device: The device that receives the batches.
        augmentation: The distribution of training and test-time transforms.
    """

    def __init__(self, array: np.ndarray, device: torch.device, augmentation: Augmentation) -> None:
        self.device = device
        self.augmentation = augmentation
        with warnings.catch_warnings(action="ignore"):  # The read-only array is never written.
            self.entries = torch.from_numpy(array)
        if (
            device.type == "cuda"
            and array.nbytes < MAX_GPU_MEMORY_FRACTION * torch.cuda.mem_get_info()[0]
        ):
            device_entries = torch.empty_like(self.entries, device=device)
            chunks = (tensor.split(COPY_CHUNK_ROWS) for tensor in (device_entries, self.entries))
            for target_chunk, source_chunk in zip(*chunks, strict=True):
                target_chunk.copy_(source_chunk)
            self.entries = device_entries

    def to_row_indices(self, rows: np.ndarray) -> Tensor:
        """Convert `rows` to an index tensor for `fetch_rows`, on the device of the entries."""
        return torch.tensor(rows, dtype=torch.long, device=self.entries.device)

    def fetch_rows(self, rows: Tensor) -> Tensor:
        """Return the entries at `rows` on `self.device`."""
        if self.device.type == "cuda" and not self.entries.is_cuda:
            # An asynchronous copy lets the host gather the next batch while the GPU computes.
            shape = (len(rows), *self.entries.shape[1:])
            pinned = torch.empty(shape, dtype=self.entries.dtype, pin_memory=True)
            torch.index_select(self.entries, 0, rows, out=pinned)
            return pinned.to(self.device, non_blocking=True)
        return self.entries.index_select(0, rows).to(self.device)

    @abstractmethod
    def sample_transforms(self, count: int, rng: np.random.Generator) -> Tensor:
        """Sample one transform from `rng` for each of `count` training samples."""

    @abstractmethod
    def get_view_transforms(self, count: int) -> Tensor:
        """Return up to `count` test-time transforms, the identity first."""

    @staticmethod
    @abstractmethod
    def render_inputs(network: Network, entries: Tensor, transforms: Tensor) -> Tensor:
        """Return the input of `network` for fetched `entries`, with one transform per entry."""


class Images(Inputs):
    """N x size x size x 3 uint8 images. A transform is a warp and a color matrix."""

    def sample_transforms(self, count: int, rng: np.random.Generator) -> Tensor:
        return torch.from_numpy(self.augmentation.sample_transforms(count, rng)).to(self.device)

    def get_view_transforms(self, count: int) -> Tensor:
        transforms = [self.augmentation.get_view_transform(index) for index in range(count)]
        return torch.from_numpy(np.stack(transforms)).to(self.device)

    @staticmethod
    def render_inputs(network: Network, entries: Tensor, transforms: Tensor) -> Tensor:
        size, antialias = network.architecture.size, network.architecture.antialias
        return render_images(
            entries, transforms, size, network.mean, network.std, antialias=antialias
        )


class Features(Inputs):
    """N x views x width features. A transform is the index of a stored view."""

    def sample_transforms(self, count: int, rng: np.random.Generator) -> Tensor:
        return torch.from_numpy(rng.integers(self.entries.shape[1], size=count)).to(self.device)

    def get_view_transforms(self, count: int) -> Tensor:
        return torch.arange(min(count, self.entries.shape[1]), device=self.device)

    @staticmethod
    def render_inputs(network: Network, entries: Tensor, transforms: Tensor) -> Tensor:
        return entries[torch.arange(len(transforms), device=transforms.device), transforms].float()


def open_inputs(path: Path, device: torch.device, augmentation: Augmentation) -> Inputs:
    """Open the `.npy` file `path`: `Images` if it is uint8, and `Features` otherwise.

    The result is cached by `device` and `augmentation`, so a process's runs use one device copy.
    """
    return _open_cached_inputs(path.resolve(), path.stat().st_mtime_ns, device, augmentation)


@functools.lru_cache(maxsize=6)
def _open_cached_inputs(
    path: Path, mtime_ns: int, device: torch.device, augmentation: Augmentation
) -> Inputs:
    """Memory-map `path`. `mtime_ns` only invalidates the cache when the file changes."""
    array = np.load(path, mmap_mode="r")
    return (Images if array.dtype == np.uint8 else Features)(array, device, augmentation)
