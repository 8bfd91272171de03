import numpy as np
import pytest

from pnps.calibration.folds import assign_folds
from pnps.calibration.groups import detect_groups, detect_unlabelled_groups, find_near_duplicates

RANDOM = np.random.default_rng(0)
CENTRES = 3 * RANDOM.normal(size=(3, 64))


def draw_images(labels, seed=0):
    return CENTRES[labels] + np.random.default_rng(seed).normal(size=(len(labels), 64))


def get_partition(groups):
    return {frozenset(np.flatnonzero(groups == group)) for group in groups}


def test_frames_of_a_burst_are_one_group():
    bursts = np.arange(9).repeat(10)
    vectors = draw_images(np.arange(9) // 3)[bursts] + 0.2 * RANDOM.normal(size=(90, 64))
    groups, blocks = detect_groups(vectors, bursts // 3)
    assert get_partition(groups) == get_partition(blocks) == get_partition(bursts)


def test_photographs_of_a_visit_are_one_block_of_separate_groups():
    visits = np.arange(12).repeat(4)
    noise = 0.55 * np.random.default_rng(9).normal(size=(48, 64))
    vectors = draw_images(np.arange(12) // 4, seed=1)[visits] + noise
    groups, blocks = detect_groups(vectors, visits // 4)
    assert len(set(groups)) == 48 and get_partition(blocks) == get_partition(visits)


@pytest.mark.parametrize("dimension_count", [4, 64])
def test_independent_images_stay_separate(dimension_count):
    labels = np.arange(3).repeat(40)
    for random in map(np.random.default_rng, range(8)):
        basis = random.normal(size=(dimension_count, 64))
        vectors = 10 * CENTRES[labels] + random.normal(size=(120, dimension_count)) @ basis
        # Blocks may chain such images by chance, which only makes the threshold conservative.
        assert len(set(detect_groups(vectors, labels).groups)) >= 116


def test_given_ids_join_images_across_classes_and_copies_join_anyway():
    labels = np.arange(2).repeat(5)
    vectors = draw_images(labels)
    vectors[3] = vectors[2]
    groups = detect_groups(vectors, labels, ["a", "", "", "", "", "a", "b", "b", "", ""]).groups
    assert {x for x in get_partition(groups) if len(x) > 1} == set(
        map(frozenset, [(0, 5), (2, 3), (6, 7)])
    )


def test_near_duplicates_of_references_are_found():
    labels = np.arange(3).repeat(20)
    references = draw_images(labels)
    queries = np.vstack(
        [references[[4, 50]] + 0.1 * RANDOM.normal(size=(2, 64)), draw_images(labels, 1)]
    )
    assert np.flatnonzero(find_near_duplicates(queries, references, labels)).tolist() == [0, 1]


def test_folds_keep_groups_whole_and_classes_even():
    labels, groups = np.arange(3).repeat(20), np.arange(30).repeat(2)
    folds = assign_folds(labels, groups, 5, seed=0)
    assert (folds[::2] == folds[1::2]).all()
    assert all(np.bincount(folds[labels == label]).tolist() == [4] * 5 for label in range(3))
    assert (folds != assign_folds(labels, groups, 5, seed=1)).any()


def test_unlabelled_images_of_a_uniform_class_are_not_a_burst():
    labels = np.arange(3).repeat(10)
    references, images = (draw_images(labels, seed) + 5 * CENTRES[labels] for seed in (1, 2))
    assert len(set(detect_unlabelled_groups(images, (), references, labels))) == 30
    bursts = images[::10].repeat(10, 0) + 0.2 * np.random.default_rng(3).normal(size=(30, 64))
    assert len(set(detect_unlabelled_groups(bursts, (), references, labels))) == 3
