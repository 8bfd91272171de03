import numpy as np
import torch
from scipy.spatial.distance import cdist
from torch.nn.functional import normalize

from pnps.features import Features
from pnps.scorers.patch_memory import PATCH_DISTANCES, PatchMemory, select_coreset

IDS, FOLDS = torch.arange(1, 7), torch.tensor([0, 0, 1, 1, 2, 2])


def create_patches(count, seed):
    generator = torch.Generator().manual_seed(seed)
    return normalize(torch.randn(count, 2, 9, 8, generator=generator), dim=-1).half()


def build_memory(patches, **config):
    memory = PatchMemory(features=["patches"], **config)
    return memory.add_images(Features({"patches": patches}), IDS, FOLDS, seed=0)


def compute_expected(image, others):
    layers = (cdist(image[k], others[:, k].flatten(0, 1), "cosine").min(1) for k in range(2))
    return (sum(layers) / 2).reshape(3, 3)


def test_distances_match_brute_force_with_and_without_own_fold():
    patches, new = create_patches(6, 0), create_patches(1, 1).float()
    memory = build_memory(patches)
    actual = memory(Features({"patches": new}))[PATCH_DISTANCES][0]
    np.testing.assert_allclose(actual, compute_expected(new[0], patches), atol=2e-3)
    held_out = memory.compute_held_out_distances(Features({"patches": patches}), IDS)
    for image, fold, actual in zip(patches, FOLDS, held_out, strict=True):
        expected = compute_expected(image, patches[fold != FOLDS])
        np.testing.assert_allclose(actual, expected, atol=2e-3)


def test_coreset_is_bounded_and_independent_of_other_folds():
    patches = create_patches(6, 0)
    changed = torch.cat([create_patches(2, 1), patches[2:]])
    first, second = (build_memory(x, fold_size=5)["patches"] for x in (patches, changed))
    assert first.shape[2] == 5 and first[1:].equal(second[1:]) and not first[0].equal(second[0])


def test_removed_image_leaves_no_patch():
    patches = create_patches(6, 0)
    memory = build_memory(patches).keep_images(IDS[1:])
    actual = memory(Features({"patches": patches[:1].float()}))[PATCH_DISTANCES][0]
    np.testing.assert_allclose(actual, compute_expected(patches[0], patches[1:]), atol=2e-3)
    assert memory.get_folds(IDS).tolist() == [-1, 0, 1, 1, 2, 2]


def test_coreset_selects_rare_points_and_skips_padding():
    points = torch.cat([torch.zeros(5, 3), torch.eye(3)[[0] * 50 + [1, 2]]])
    assert sorted(select_coreset(points[None], 3, seed=0)[0].tolist()) == [5, 55, 56]
