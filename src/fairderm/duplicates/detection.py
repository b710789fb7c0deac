"""Find the pairs of images that show the same skin: copies, crops and repeated photographs."""

import itertools
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits
from tqdm import tqdm

from fairderm.duplicates.cache import DetectionCache
from fairderm.duplicates.embeddings import BACKBONE, ImageEncoder, find_embedding_candidates
from fairderm.duplicates.keypoints import Keypoints, extract_keypoints, restore_grayscale
from fairderm.duplicates.links import Pair, select_links
from fairderm.duplicates.matching import find_alignments
from fairderm.duplicates.verification import Evidence, verify_alignment
from fairderm.duplicates.voting import find_keypoint_candidates
from fairderm.errors import InputError
from fairderm.storage import hash_file
from fairderm.versions import DUPLICATES

__all__ = ["BACKBONE", "find_duplicate_pairs"]

IMAGE_BATCH_SIZE = 32
PAIR_BATCH_SIZE = 512


def find_duplicate_pairs(
    images: np.ndarray,
    aspects: np.ndarray,
    keys: Sequence[str],
    *,
    cache_directory: Path | None = None,
    pretrained: bool = True,
    weights: str | None = None,
    device: str = "auto",
) -> np.ndarray:
    """Find near-duplicates. The result does not depend on the order of the rows.

    Args:
        images: uint8 RGB of shape (N, S, S, 3), or any sequence of such rows.
        aspects: Width / height of each original image, of shape (N,).
        keys: Content hash of each image. Rows with equal keys are duplicates.
        cache_directory: Where per-image results and verified pairs persist. A pair that was
            verified in an earlier call stays a candidate, so new images do not displace it.
        pretrained: Whether to add candidates from `BACKBONE`. If false, nothing is downloaded.
        weights: Path of a local weights file of `BACKBONE`, which replaces the download.
        device: Where `BACKBONE` runs: `cpu`, `cuda`, `mps` or `auto`.

    Returns:
        Sorted int64 row pairs of shape (K, 2), the lower row first. Clusters are their connected
        components: not every pair within a cluster is listed.

    Raises:
        InputError: The lengths differ, or the weights cannot be downloaded or read.
    """
    if not len(images) == len(aspects) == len(keys):
        raise InputError(
            f"images, aspects and keys have lengths {len(images)}, {len(aspects)} and "
            f"{len(keys)}; expected equal lengths."
        )
    unique_keys, rows, inverse = np.unique(list(keys), return_index=True, return_inverse=True)
    pairs = [(rows[index], row) for row, index in enumerate(inverse) if rows[index] != row]
    if len(rows) > 1:
        with _open_cache(cache_directory, len(images[0])) as cache:
            detector = _Detector(images, np.asarray(aspects), unique_keys.tolist(), rows, cache)
            candidates: set[Pair] = set()
            if pretrained or weights:
                embeddings = detector.compute_embeddings(weights, device)
                candidates |= find_embedding_candidates(embeddings)
            detector.store_keypoints()
            candidates |= find_keypoint_candidates(detector.load_keypoints, len(rows))
            links = select_links(detector.verify_pairs(candidates), len(rows))
        pairs += [(rows[first], int(rows[second])) for first, second in links]
    return np.unique(np.sort(np.array(pairs, np.int64).reshape(-1, 2)), axis=0)


@contextmanager
def _open_cache(directory: Path | None, image_size: int) -> Iterator[DetectionCache]:
    """Open the cache in `directory`, or in a temporary one, which keeps keypoints out of memory."""
    with tempfile.TemporaryDirectory(prefix="fairderm-duplicates-") as temporary_directory:
        path = Path(
            directory or temporary_directory, f"duplicates-{DUPLICATES}-{image_size}px.sqlite"
        )
        with closing(DetectionCache(path)) as cache:
            yield cache


class _Detector:
    """The cached steps of detection. Index `i` is the image `keys[i]`, at `images[rows[i]]`."""

    def __init__(
        self,
        images: np.ndarray,
        aspects: np.ndarray,
        keys: list[str],
        rows: np.ndarray,
        cache: DetectionCache,
    ) -> None:
        self.images, self.aspects, self.keys, self.rows = images, aspects[rows], keys, rows
        self.cache = cache

    def compute_embeddings(self, weights: str | None, device: str) -> np.ndarray:
        """Return the N x D embeddings. The network is loaded only if some are not cached."""
        model = hash_file(weights) if weights else BACKBONE
        embeddings = self.cache.read_embeddings(model)
        if indices := [index for index, key in enumerate(self.keys) if key not in embeddings]:
            encoder = ImageEncoder(weights, device)
            for batch in _iterate_batches(indices, IMAGE_BATCH_SIZE, "Embedding", "image"):
                squares = [self.images[self.rows[index]] for index in batch]
                vectors = encoder.embed_images(squares, self.aspects[batch])
                new_embeddings = dict(zip(self._get_keys(batch), vectors, strict=True))
                self.cache.write_embeddings(model, new_embeddings)
                embeddings |= new_embeddings
        return np.stack([embeddings[key] for key in self.keys])

    def store_keypoints(self) -> None:
        """Extract and cache the keypoints of the images that have none in the cache."""
        cached_keys = self.cache.list_keypoint_keys()
        indices = [index for index, key in enumerate(self.keys) if key not in cached_keys]
        with ThreadPoolExecutor() as pool:
            for batch in _iterate_batches(indices, 4 * IMAGE_BATCH_SIZE, "Keypoints", "image"):
                keypoints = pool.map(extract_keypoints, map(self._load_grayscale, batch))
                self.cache.write_keypoints(dict(zip(self._get_keys(batch), keypoints, strict=True)))

    def load_keypoints(self, index: int) -> Keypoints:
        """Return the keypoints of image `index`, which `store_keypoints` has cached."""
        return self.cache.read_keypoints(self.keys[index])

    def verify_pairs(self, candidates: set[Pair]) -> dict[Pair, Evidence]:
        """Return the evidence for `candidates`, and for every pair that is in the cache."""
        indices_by_key = {key: index for index, key in enumerate(self.keys)}
        verdicts = {
            (indices_by_key[first_key], indices_by_key[second_key]): Evidence(evidence)
            for first_key, second_key, evidence in self.cache.read_verdicts()
            if first_key in indices_by_key and second_key in indices_by_key
        }
        new_pairs = sorted({(min(pair), max(pair)) for pair in candidates} - verdicts.keys())
        # The matrices are too small for BLAS threads to help.
        with threadpool_limits(1, user_api="blas"):
            for batch in _iterate_batches(new_pairs, PAIR_BATCH_SIZE, "Matching", "pair"):
                verdicts |= {pair: self._verify_pair(*pair) for pair in batch}
                self.cache.write_verdicts(
                    (self.keys[first], self.keys[second], verdicts[first, second])
                    for first, second in batch
                )
        return verdicts

    def _verify_pair(self, first: int, second: int) -> Evidence:
        evidence = Evidence.NONE
        for matrix in find_alignments(self.load_keypoints(first), self.load_keypoints(second)):
            source, target = self._load_grayscale(first), self._load_grayscale(second)
            evidence = max(evidence, verify_alignment(source, target, matrix))
            if evidence == Evidence.STRONG:
                break
        return evidence

    def _load_grayscale(self, index: int) -> np.ndarray:
        return restore_grayscale(self.images[self.rows[index]], self.aspects[index])

    def _get_keys(self, indices: list[int]) -> list[str]:
        return [self.keys[index] for index in indices]


def _iterate_batches[Item](
    items: list[Item], batch_size: int, description: str, unit: str
) -> Iterator[list[Item]]:
    with tqdm(desc=description, total=len(items), unit=unit, disable=None, leave=False) as progress:
        for batch in itertools.batched(items, batch_size):
            yield list(batch)
            progress.update(len(batch))
