"""Clusters: sets of rows that must stay on one side of a split."""

import numpy as np
import pandas as pd
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from fairderm.data.values import normalize_codes


def link_clusters(*id_columns: pd.Series) -> np.ndarray:
    """Label the connected components of rows that have an equal id in any column.

    Args:
        *id_columns: Columns of length N, such as lesion and patient ids. A missing id links
            no rows.

    Returns:
        int64 cluster indices of shape (N,). They follow the sorted ids, so they do not depend on
        row order. Rows without any id come last, one cluster each.
    """
    row_count = len(id_columns[0])
    id_nodes, row_indices, id_count = [], [], 0
    for column in id_columns:
        codes, unique_ids = pd.factorize(normalize_codes(column), sort=True)
        rows_with_id = np.flatnonzero(codes >= 0)
        id_nodes.append(id_count + codes[rows_with_id])
        row_indices.append(rows_with_id)
        id_count += len(unique_ids)
    # The graph's nodes are the ids, then the rows. Components are ordered by their first node.
    edges = np.concatenate(id_nodes), id_count + np.concatenate(row_indices)
    graph = coo_array((np.ones(len(edges[0])), edges), shape=(id_count + row_count,) * 2)
    return connected_components(graph, directed=False)[1][id_count:].astype(np.int64)


def qualify_lesion_ids(lesions: pd.Series, patients: pd.Series) -> pd.Series:
    """Make lesion ids unique across patients, for tables that number them within each patient.

    Args:
        lesions: Lesion ids.
        patients: Patient ids, indexed like `lesions`.

    Returns:
        The normalized ids. One that several patients have becomes "PATIENT_LESION", or is missing
        in a row without a patient. Any other is unchanged.
    """
    lesions, patients = normalize_codes(lesions), normalize_codes(patients)
    is_reused = patients.groupby(lesions.to_numpy()).transform("nunique") > 1
    qualified_ids = (patients.map(str) + "_" + lesions.map(str)).where(patients.notna())
    return lesions.mask(is_reused, qualified_ids)
