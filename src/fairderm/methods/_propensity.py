"""The propensity P(label | confounders): a prediction from the confounders alone.

The default model is a logistic regression on the confounders' logits. The flexible model has
splines, tuned regularization and cross-fitting, and replaces it only if it is clearly better in
cross-validation.
"""

import numpy as np
import pandas as pd
from scipy.special import entr, logit
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import SplineTransformer

from fairderm.methods._base import Samples
from fairderm.splits.attributes import encode_attributes
from fairderm.storage import compute_hash

MIN_PROBABILITY = 1e-4
PENALTIES = (300.0, 10.0, 1 / 3)
"""The values of scikit-learn's `alpha` that the flexible model is tuned over."""
SPLINE_KNOTS = np.linspace(0, 1, 5)[:, None]
SELECTION_FOLD_COUNT, CROSS_FITTING_FOLD_COUNT = 3, 5
MAX_SELECTION_SAMPLES = 3000
MIN_CLASS_SAMPLES = 15
MAX_SIMPLE_CATEGORIES = 8
# The held-out log loss that the flexible model must save, as a fraction of the labels' entropy.
# Splines save up to 5% on real artifact scores, which keep the default model.
MIN_NONLINEAR_GAIN, MIN_OVERFITTING_GAIN = 0.08, 0.03
MIN_GAIN_STANDARD_ERRORS = 4

_selections: dict[str, float | None] = {}


def compute_log_propensity(training: Samples, samples: Samples, class_count: int) -> np.ndarray:
    """Estimate log P(class | confounders).

    Args:
        training: The samples to fit on. Without confounders, the estimate is their class prior.
        samples: The N samples to predict. The flexible model predicts a row of `training` from a
            fit that excludes it.
        class_count: Number of classes.

    Returns:
        N x `class_count` log-probabilities, at least log(`MIN_PROBABILITY`).
    """
    targets, training_count = training.targets, len(training)
    if training.confounders.empty:
        prior = np.bincount(targets, minlength=class_count) / training_count
        return np.log(np.tile(prior, (len(samples), 1)).clip(MIN_PROBABILITY))
    confounders = pd.concat([training.confounders, samples.confounders], ignore_index=True)
    encoded = encode_attributes(confounders).to_numpy(float)
    penalty = select_flexible_model(training)
    if penalty is None:
        design, queries = np.split(_build_linear_design(encoded), [training_count])
        return _fit_log_probabilities(design, targets, queries, class_count)

    design, queries = np.split(_build_spline_design(encoded), [training_count])
    training_folds = _assign_folds(targets, CROSS_FITTING_FOLD_COUNT)
    fold_by_row = dict(zip(training.rows, training_folds, strict=True))
    # A sample outside the training set has fold -1, which excludes nothing from the fit.
    sample_folds = np.array([fold_by_row.get(row, -1) for row in samples.rows])
    log_propensity = np.empty((len(samples), class_count))
    for fold in np.unique(sample_folds):
        is_fitted, is_queried = training_folds != fold, sample_folds == fold
        log_propensity[is_queried] = _fit_log_probabilities(
            design[is_fitted], targets[is_fitted], queries[is_queried], class_count, penalty
        )
    return log_propensity


def select_flexible_model(training: Samples) -> float | None:
    """Return the flexible model's `alpha` for `training`, or None if the default model suffices."""
    has_continuous_column = (training.confounders.select_dtypes("number").nunique() > 2).any()
    if not (has_continuous_column or _has_many_categories(training.confounders)):
        return None
    row_hashes = pd.util.hash_pandas_object(training.confounders, index=False).to_numpy()
    key = compute_hash(row_hashes, training.targets)
    if key not in _selections:
        _selections[key] = _compare_models(training)
    return _selections[key]


def _has_many_categories(confounders: pd.DataFrame) -> bool:
    category_counts = confounders.select_dtypes(exclude="number").nunique()
    return bool((category_counts > MAX_SIMPLE_CATEGORIES).any())


def _compare_models(training: Samples) -> float | None:
    indices = np.random.default_rng(0).permutation(len(training))[:MAX_SELECTION_SAMPLES]
    targets = training.targets[indices]
    class_sizes = np.bincount(targets)
    if (class_sizes >= MIN_CLASS_SAMPLES).sum() < 2:
        return None
    encoded = encode_attributes(training.confounders).to_numpy(float)[indices]
    spline_design = _build_spline_design(encoded)
    losses = {alpha: _compute_held_out_losses(spline_design, targets, alpha) for alpha in PENALTIES}
    penalty = min(losses, key=lambda alpha: losses[alpha].mean())
    default_losses = _compute_held_out_losses(_build_linear_design(encoded), targets)
    gains = default_losses - losses[penalty]
    can_overfit = _has_many_categories(training.confounders)
    min_gain = max(
        (MIN_OVERFITTING_GAIN if can_overfit else MIN_NONLINEAR_GAIN)
        * entr(class_sizes / len(targets)).sum(),
        MIN_GAIN_STANDARD_ERRORS * gains.std() / np.sqrt(len(gains)),
    )
    return penalty if gains.mean() > min_gain else None


def _build_linear_design(encoded: np.ndarray) -> np.ndarray:
    return logit(encoded.clip(0.01, 0.99))


def _build_spline_design(encoded: np.ndarray) -> np.ndarray:
    """Expand each column of `encoded` that is not an indicator into a B-spline basis."""
    splines = SplineTransformer(degree=2, knots=SPLINE_KNOTS)
    return np.hstack(
        [
            column if np.isin(column, (0, 1)).all() else splines.fit_transform(column)
            for column in encoded.T[:, :, None]
        ]
    )


def _assign_folds(targets: np.ndarray, fold_count: int) -> np.ndarray:
    """Return each sample's fold, stratified by `targets`."""
    order = np.lexsort((np.random.default_rng(0).random(len(targets)), targets))
    return order.argsort() % fold_count


def _compute_held_out_losses(
    design: np.ndarray, targets: np.ndarray, penalty: float = 1.0
) -> np.ndarray:
    """Return each sample's cross-validated log loss."""
    folds, losses = _assign_folds(targets, SELECTION_FOLD_COUNT), np.empty(len(targets))
    for fold in range(SELECTION_FOLD_COUNT):
        rows = folds == fold
        log_probabilities = _fit_log_probabilities(
            design[~rows], targets[~rows], design[rows], targets.max() + 1, penalty
        )
        losses[rows] = -log_probabilities[np.arange(rows.sum()), targets[rows]]
    return losses


def _fit_log_probabilities(
    design: np.ndarray,
    targets: np.ndarray,
    queries: np.ndarray,
    class_count: int,
    penalty: float = 1.0,
) -> np.ndarray:
    """Fit a logistic regression to `design`, and return its log-probabilities for `queries`."""
    model = LogisticRegression(alpha=penalty, max_iter=1000).fit(design, targets)
    probabilities = np.zeros((len(queries), class_count))
    probabilities[:, model.classes_] = model.predict_proba(queries)
    return np.log(probabilities.clip(MIN_PROBABILITY))
