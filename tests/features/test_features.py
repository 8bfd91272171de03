import pytest
import torch

from pnps import PnpsError
from pnps.features import ComponentState, Features, TrainingSet
from pnps.scorers import SCORERS


def create_lazy_features(start, count, requests):
    values = torch.arange(start, start + count)

    def load_rows(rows):
        requests.append(values[rows].tolist())
        return 10 * values[rows]

    return Features({"value": values, "lazy": load_rows})


def test_lazy_feature_loads_only_the_selected_rows_in_order():
    requests = []
    parts = [create_lazy_features(0, 3, requests), create_lazy_features(3, 4, requests)]
    selected = Features.concatenate(parts).select_rows(torch.tensor([5, 0, 6, 2]))
    selected = selected.select_rows(torch.tensor([True, True, False, True]))
    assert selected["value"].tolist() == [5, 0, 2] and requests == []
    assert selected["lazy"].tolist() == [50, 0, 20] and requests == [[0, 2], [5]]


def test_select_classes_renumbers_labels_and_keeps_outliers():
    labels = torch.tensor([0, 1, 2, -1, 2])
    training_set = TrainingSet(Features({"x": torch.arange(5)}), labels, labels, torch.arange(3))
    subset = training_set.select_classes(torch.tensor([True, False, True]))
    assert subset.features["x"].tolist() == [0, 2, 3, 4]
    assert (subset.labels.tolist(), subset.classes.tolist()) == ([0, 1, -1, 1], [0, 2])


def test_sample_rows_thins_the_largest_class_first():
    labels = torch.tensor([0] * 20 + [1] * 3)
    training_set = TrainingSet(Features({"x": labels}), labels, labels, torch.arange(2))
    assert labels[training_set.sample_rows(8)].bincount().tolist() == [5, 3]


@pytest.mark.parametrize(("type_name", "version"), [("mahalanobis", 99), ("future", 1)])
def test_newer_component_is_rejected_with_advice_to_upgrade(type_name, version):
    with pytest.raises(PnpsError, match=r"(?i)upgrade pnps"):
        SCORERS.load_component(ComponentState(type_name, version))
