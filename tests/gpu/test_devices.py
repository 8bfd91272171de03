"""Detectors on the batched path, with the CPU's one-image path as the expected values."""

import pytest

from pnps import Detector


def assert_same_results(actual, expected, tolerance):
    assert [(x.path, x.label, x.error) for x in actual] == [
        (x.path, x.label, x.error) for x in expected
    ]
    expected_scores = [x.ood_score for x in expected]
    assert [x.ood_score for x in actual] == pytest.approx(expected_scores, abs=tolerance)


def test_score_does_not_depend_on_the_batch(device, tiny_siglip, task, tmp_path):
    detector = Detector.fit(task / "train", backbone=tiny_siglip, device=device)
    (tmp_path / "broken.png").write_bytes(b"not an image")
    paths = sorted((task / "test").glob("*/*"))
    paths.insert(3, tmp_path / "broken.png")
    batched = detector.predict(paths)
    detector.extractor.cache.clear()
    assert [x.error is not None for x in batched] == [index == 3 for index in range(31)]
    assert_same_results(batched, [detector.predict(path)[0] for path in paths], 0.02)


@pytest.mark.parametrize("method", ["auto", "paper"])
def test_detector_fitted_on_a_device_loads_on_the_cpu(device, method, tiny_siglip, task, tmp_path):
    options = {"backbone": tiny_siglip, "method": method, "precision": "float32"}
    fitted = Detector.fit(task / "train", device=device, **options)
    fitted.save(tmp_path / "detector")
    actual = fitted.predict([task / "test", task / "ood"])
    loaded = Detector.load(tmp_path / "detector", device="cpu")
    loaded.extractor.batch_size = None
    loaded.extractor.cache.clear()
    assert_same_results(actual, loaded.predict([task / "test", task / "ood"]), 0.02)


def test_false_alarm_rate_holds_across_devices(device, data, tmp_path):
    if device == "cpu":
        pytest.skip("it compares a GPU with the CPU")
    Detector.fit(data / "cifar100/train", device=device, fine_tune=False).save(tmp_path / "saved")
    rates = []
    for name in (device, "cpu"):
        results = Detector.load(tmp_path / "saved", device=name).predict(data / "cifar100/test")
        rates.append(sum(result.unknown for result in results) / len(results))
    assert rates[0] == pytest.approx(rates[1], abs=0.015)
