"""Cross-validation folds that keep groups whole and classes even."""

import numpy as np


def assign_folds(labels: np.ndarray, groups: np.ndarray, fold_count: int, seed: int) -> np.ndarray:
    """Return (n,) fold indices below `fold_count`, equal within each of `groups`.

    Each group, largest first, joins the fold that has the fewest images of its first image's
    class. scikit-learn's `StratifiedGroupKFold` rejects more folds than a class has images, which
    leave-one-group-out needs.
    """
    _, first_rows, group_indices, sizes = np.unique(
        groups, return_index=True, return_inverse=True, return_counts=True
    )
    classes, class_indices = np.unique(labels[first_rows], return_inverse=True)
    class_loads, total_loads = np.zeros((len(classes), fold_count)), np.zeros(fold_count)
    group_folds = np.zeros(len(sizes), np.int64)
    ties = np.random.default_rng(seed).random(len(sizes))
    for group in np.lexsort((ties, -sizes, class_indices)):
        loads = class_loads[class_indices[group]]
        group_folds[group] = fold = np.lexsort((total_loads, loads))[0]
        loads[fold] += sizes[group]
        total_loads[fold] += sizes[group]
    return group_folds[group_indices]
