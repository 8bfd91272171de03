import pickle

import pytest
import torch
from PIL import Image
from sklearn.metrics import roc_auc_score

from pnps import PnpsError

benchmark = pytest.importorskip("pytorch_ood.benchmark")
transforms = pytest.importorskip("torchvision.transforms")

from pnps.integrations.pytorch_ood import PnpsDetector  # noqa: E402

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class ShapeBenchmark(benchmark.Benchmark):
    ood_names = ("yellow",)

    def __init__(self, task, transform):
        self.paths = sorted(task.glob("test/*/*")) + sorted(task.glob("ood/yellow/*"))
        self.pairs = [(transform(Image.open(p)), -("ood" in p.parts[-3:])) for p in self.paths]

    def train_set(self):
        return []

    def test_sets(self, known=True, unknown=True):
        return [self.pairs]


def test_benchmark_reports_the_auroc_of_predict(detector, task):
    adapter = PnpsDetector(detector)
    shapes = ShapeBenchmark(task, pickle.loads(pickle.dumps(adapter.transform)))
    (metrics,) = shapes.evaluate(adapter.fit([]), loader_kwargs={"batch_size": 7})
    scores = [result.ood_score for result in detector.predict(shapes.paths)]
    assert metrics["AUROC"] == pytest.approx(roc_auc_score([0] * 30 + [1] * 10, scores))
    assert adapter(torch.stack([x for x, _ in shapes.pairs])).tolist() == scores


@pytest.mark.parametrize(("mean", "std"), [(MEAN, STD), (0, 1)])
def test_normalised_floats_get_the_scores_of_their_files(detector, task, mean, std):
    transform = transforms.Compose([transforms.ToTensor(), transforms.Normalize(mean, std)])
    shapes = ShapeBenchmark(task, transform)
    scores = PnpsDetector(detector, mean=mean, std=std)(torch.stack([x for x, _ in shapes.pairs]))
    assert scores.tolist() == [result.ood_score for result in detector.predict(shapes.paths)]


def test_ambiguous_batches_raise(detector):
    normalised = torch.linspace(-2, 2, 3 * 64).view(1, 3, 8, 8)
    with pytest.raises(PnpsError, match="ambiguous"):
        PnpsDetector(detector)(normalised.sigmoid())
    for batch in (normalised, normalised * torch.nan):
        with pytest.raises(PnpsError, match="expected 0 to 1"):
            PnpsDetector(detector, mean=0, std=1)(batch)
    with pytest.raises(PnpsError, match="batch, 3, height"):
        PnpsDetector(detector)(torch.zeros(1, 8, 8, 3, dtype=torch.uint8))
    with pytest.raises(PnpsError, match="Pass both"):
        PnpsDetector(detector, mean=MEAN)
