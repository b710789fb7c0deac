"""Choose the verified pairs that become links, and label the clusters that links form."""

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from fairderm.duplicates.verification import Evidence

# Weak evidence that chains more clusters than this comes from something shared by many images,
# such as a watermark over the entire frame.
MAX_WEAKLY_LINKED_CLUSTERS = 12

type Pair = tuple[int, int]


def label_clusters(pairs: np.ndarray | list[Pair], image_count: int) -> np.ndarray:
    """Return the connected component of each of `image_count` images, given K index `pairs`."""
    first, second = np.array(pairs, np.int64).reshape(-1, 2).T
    graph = coo_array((np.ones(len(first)), (first, second)), shape=(image_count, image_count))
    return connected_components(graph, directed=False)[1]


def select_links(verdicts: dict[Pair, Evidence], image_count: int) -> list[Pair]:
    """Return the strong pairs of `verdicts`, and the weak ones that form no long chain."""
    strong_pairs = [pair for pair, evidence in verdicts.items() if evidence == Evidence.STRONG]
    weak_pairs = [pair for pair, evidence in verdicts.items() if evidence == Evidence.WEAK]
    representatives = np.unique(label_clusters(strong_pairs, image_count), return_index=True)[1]
    chains = label_clusters(strong_pairs + weak_pairs, image_count)
    is_short = np.bincount(chains[representatives]) <= MAX_WEAKLY_LINKED_CLUSTERS
    return strong_pairs + [pair for pair in weak_pairs if is_short[chains[pair[0]]]]
