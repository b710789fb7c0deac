"""The baseline training loop, equivalent to the artifact paper's released code.

A DataLoader decodes a JPEG and applies torchvision's PIL transforms for every sample, and the
network runs eagerly in fp32.
"""

import itertools
import time

import timm
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms


class JpegDataset(Dataset):
    """Cycles through `image_paths`, with `view_count` consecutive augmented views of each."""

    def __init__(self, image_paths, size, view_count):
        self.image_paths, self.view_count = image_paths, view_count
        self.transform = transforms.Compose(
            [
                transforms.RandomHorizontalFlip(),
                transforms.RandomVerticalFlip(),
                transforms.RandomResizedCrop(size, scale=(0.75, 1)),
                transforms.RandomRotation(45),
                transforms.ColorJitter(hue=0.1),
                transforms.ToTensor(),
                transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
            ]
        )

    def __len__(self):
        return 10**6

    def __getitem__(self, index):
        path = self.image_paths[index // self.view_count % len(self.image_paths)]
        return self.transform(Image.open(path).convert("RGB")), index % 2


def measure_throughput(
    image_paths, *, backbone, size, batch_size, worker_count, device, step_count, view_count=None
):
    """Return images per second in training, or views per second if `view_count` is set."""
    is_training = view_count is None
    model = timm.create_model(backbone, num_classes=2).to(device).train(is_training)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9, weight_decay=1e-3)
    dataset = JpegDataset(image_paths, size, view_count or 1)
    loader = DataLoader(dataset, batch_size, num_workers=worker_count, pin_memory=device == "cuda")
    # On a GPU the workers are the bottleneck, once their prefetched batches are consumed.
    warm_up_steps = 2 * worker_count + 2 if device == "cuda" else 2
    for step, (images, labels) in enumerate(itertools.islice(loader, warm_up_steps + step_count)):
        with torch.set_grad_enabled(is_training):
            loss = torch.nn.functional.cross_entropy(model(images.to(device)), labels.to(device))
        if is_training:
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        loss.item()  # Synchronizes the device.
        if step == warm_up_steps - 1:
            start = time.perf_counter()
        end = time.perf_counter()
    return step_count * batch_size / (end - start)
