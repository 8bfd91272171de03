"""A small task with known structure: classes are directions, and images are noisy copies."""

from itertools import permutations

import torch
from torch.nn.functional import normalize

from pnps.features import Features, TrainingSet
from pnps.prompts import Prompts

UNEVEN_SUPERCLASSES = [[0, 2, 5], [1, 4], [3]]
EMBEDDING, PATCHES = "backbone.embedding", "backbone.patches"


class SyntheticTask:
    def __init__(self, superclasses=UNEVEN_SUPERCLASSES, dimension=24, feature_count=3, seed=0):
        self.generator = torch.Generator().manual_seed(seed)
        self.class_count = sum(map(len, superclasses))
        # Real embeddings share a large common component, which keeps their cosines close together.
        self.centres = self.sample_noise(self.class_count + 3, dimension)
        self.centres += 2 * self.sample_noise(dimension)
        pairs = sorted(pair for classes in superclasses for pair in permutations(classes, 2))
        pairs = torch.tensor(pairs, dtype=torch.long).reshape(-1, 2)
        names = self.centres[: self.class_count] + self.sample_noise(self.class_count, dimension)
        self.prompts = Prompts(
            normalize(names, dim=-1),
            self.sample_vectors(names, feature_count, 0.3),
            pairs,
            self.sample_vectors(names[pairs[:, 0]], feature_count, 0.3),
        )

    def sample_noise(self, *shape):
        return torch.randn(shape, generator=self.generator)

    def sample_vectors(self, centres, count, deviation):
        noise = self.sample_noise(len(centres), count, centres.shape[1])
        return normalize(centres[:, None] + deviation * noise, dim=-1)

    def sample_images(self, counts, patch_count=9, deviation=0.6):
        """Return `counts[c]` images of class c. The three classes after the known ones are OOD."""
        labels = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
        columns = {
            EMBEDDING: self.sample_vectors(self.centres[labels], 1, deviation)[:, 0],
            PATCHES: self.sample_vectors(self.centres[labels], patch_count, 2 * deviation),
        }
        groups, classes = torch.arange(len(labels)), torch.arange(self.class_count)
        return TrainingSet(Features(columns), labels, groups, classes)
