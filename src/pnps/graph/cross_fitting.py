"""The fit of phase 3, on out-of-fold inputs, so that training graphs resemble test graphs."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from pnps.features import FeatureLoader
from pnps.graph.examples import GraphExamples, build_examples, concatenate_examples
from pnps.graph.model import GraphModel
from pnps.graph.nodes import downsample_patches
from pnps.graph.prototypes import WhitenedPrototypes
from pnps.graph.training import fit_base_weights, train_head
from pnps.progress import track_progress

BATCH_SIZE = 16
SAMPLE_SIZE = 128


def fit_graph_model(
    model: GraphModel,
    load_patches: FeatureLoader,
    labels: Tensor,  # (n,)
    folds: Tensor,  # (n,), with -1 for an image that is never held out
    aligned_logits: Tensor,  # (n, C), from the alignment without each image's fold
    project_prompts: Callable[[int], Tensor],  # applies W^T of the alignment without a fold
    *,
    seed: int,
    device: str = "cpu",
) -> Tensor:
    """Fit `model` in place, and return its logits for a sample of the out-of-fold graphs.

    If no image can be held out, only the prototypes are fitted, and no logits are returned.
    """
    settings, head, shape = model.settings, model.head, model.prototypes.class_means.shape
    pooled = torch.zeros(len(labels), shape[1])
    if settings.whitened_cosine:
        batches = torch.arange(len(labels)).split(BATCH_SIZE)
        for batch in track_progress(batches, "Pooling patches", len(batches)):
            pooled[batch] = load_patches(batch).mean(1)
        model.prototypes.fit(pooled, labels)
    generator = torch.Generator().manual_seed(seed)
    order = torch.randperm(len(labels), generator=generator)
    rows = order[folds[order] >= 0][: settings.max_images]
    if not (fold_indices := folds[rows].unique().tolist()):
        return aligned_logits[:0]
    sample = downsample_patches(load_patches(order[:SAMPLE_SIZE]), settings.max_grid_size)
    model.projection.fit(sample.flatten(0, 1), project_prompts(fold_indices[0]))

    def generate_examples() -> Iterator[GraphExamples]:
        for fold in track_progress(fold_indices, "Building graphs", len(fold_indices)):
            prototypes, prompts = WhitenedPrototypes(*shape), project_prompts(fold)
            if settings.whitened_cosine:
                prototypes.fit(pooled[folds != fold], labels[folds != fold])
            for batch in rows[folds[rows] == fold].split(BATCH_SIZE):
                logits = torch.stack([aligned_logits[batch], prototypes(pooled[batch])], -1)
                patches = load_patches(batch)
                yield build_examples(model, patches, prompts, logits, labels[batch], generator)

    examples = concatenate_examples(generate_examples(), len(rows))
    head.base_weights, head.offset = fit_base_weights(
        examples.base_logits, examples.labels, model.sizes.margin
    )
    train_head(head, examples, settings, seed, device)
    rows = order[order < len(rows)][:SAMPLE_SIZE]
    return head(examples.get_graphs(rows, torch.zeros_like(rows)), examples.base_logits[rows])
