"""Super-classes, and the sibling pairs within them."""

import itertools
from collections.abc import Container, Hashable, Iterable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import normalize

from pnps.prompts.descriptions import ClassDescription

# Ward's method needs quadratic memory, so larger sets are first bisected.
_MAX_WARD_SIZE = 4096


def compute_class_embeddings(name_embeddings: Tensor, class_means: Tensor | None) -> Tensor:
    """Join (C, d) name embeddings, zero where a class has no words, with (C, d) mean images.

    Each modality is centred separately, which removes the modality gap. Rows have unit norm.
    """
    has_words = name_embeddings.any(dim=1, keepdim=True)
    mean_name = name_embeddings.sum(dim=0) / has_words.sum().clamp(min=1)
    modalities = [(name_embeddings - mean_name) * has_words]
    if class_means is not None:
        modalities.append(class_means - class_means.mean(dim=0))
    return normalize(torch.cat([normalize(modality) for modality in modalities], dim=1))


def group_indices(labels: Iterable[Hashable]) -> list[list[int]]:
    """Return the indices of each distinct label, in order of first appearance."""
    indices: dict[Hashable, list[int]] = {}
    for index, label in enumerate(labels):
        indices.setdefault(label, []).append(index)
    return list(indices.values())


def cluster_rows(embeddings: Tensor, rows: Sequence[int], max_size: int) -> list[list[int]]:
    """Partition `rows` into the largest subtrees of Ward's tree with at most `max_size` leaves."""
    if len(rows) <= max_size:
        return [sorted(rows)] if rows else []
    points = embeddings[list(rows)]
    if len(rows) > _MAX_WARD_SIZE:
        centred = points - points.mean(dim=0)
        principal_axis = torch.linalg.eigh(centred.T @ centred).eigenvectors[:, -1]
        halves = torch.tensor(rows)[(centred @ principal_axis).argsort(stable=True)].chunk(2)
        return sorted(c for h in halves for c in cluster_rows(embeddings, h.tolist(), max_size))

    from scipy.cluster.hierarchy import ward

    subtrees = {leaf: [row] for leaf, row in enumerate(rows)}
    merges = ward(torch.pdist(points.double()).numpy()).astype(int).tolist()
    for node, (left, right, _, size) in enumerate(merges, start=len(rows)):
        if size <= max_size:
            subtrees[node] = subtrees.pop(left) + subtrees.pop(right)
    return sorted(map(sorted, subtrees.values()))


def make_unique_name(name: str, used_names: Container[str]) -> str:
    """Return `name`, with a numeric suffix if it is among the case-folded `used_names`."""
    candidates = itertools.chain([name], (f"{name} {suffix}" for suffix in itertools.count(2)))
    return next(candidate for candidate in candidates if candidate.casefold() not in used_names)


def assign_groups(classes: Sequence[ClassDescription], embeddings: Tensor, size: int) -> list[str]:
    """Return each class's super-class: its own, or else its nearest neighbour's.

    The remaining classes form clusters of at most `size`, each named after its most central class.
    """
    groups = [entry.group for entry in classes]
    for index in [i for i, group in enumerate(groups) if not group] if any(groups) else []:
        similarity = embeddings @ embeddings[index]
        similarity[index] = -torch.inf
        groups[index] = classes[int(similarity.argmax())].group
    used_names = {group.casefold() for group in groups}
    for rows in cluster_rows(embeddings, [i for i, group in enumerate(groups) if not group], size):
        central = rows[int((embeddings[rows] @ embeddings[rows].mean(dim=0)).argmax())]
        name = make_unique_name(f"like {classes[central].words}", used_names)
        used_names.add(name.casefold())
        for row in rows:
            groups[row] = name
    return groups


def find_sibling_pairs(groups: Sequence[str], embeddings: Tensor, count: int | None) -> Tensor:
    """Return sorted (P, 2) pairs: each class with its `count` nearest siblings, in both orders."""
    pairs: set[tuple[int, int]] = set()
    for members in group_indices(group.casefold() for group in groups):
        siblings = embeddings[members]
        for row, index in enumerate(members):
            order = (siblings @ siblings[row]).argsort(descending=True, stable=True)
            for other in order[order != row][:count].tolist():
                pairs |= {(index, members[other]), (members[other], index)}
    return torch.tensor(sorted(pairs), dtype=torch.int64).reshape(-1, 2)
