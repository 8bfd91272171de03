"""Guard a ResNet-18 whose head is trained on a task, and compare with pytorch-ood on that network.

python benchmarks/classifier.py TASK
"""

import argparse
from pathlib import Path

import numpy as np
import timm
import torch
from pytorch_ood.detector import KNN, EnergyBased, ViM
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

from pnps import Detector
from pnps.images import decode_image, find_images, load_labelled_images


@torch.no_grad()
def extract_features(model, transform, paths) -> torch.Tensor:
    """Return the pooled features of `paths`, computed without pnps's encoders."""
    images = (transform(decode_image(path))[None] for path in paths)
    return torch.cat([model.forward_head(model.forward_features(x), True) for x in images])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("task", type=Path, help="a directory with train/, test/ and ood/")
    task = parser.parse_args().task
    training = load_labelled_images(task / "train")
    known, unknown = (list(find_images([task / split])) for split in ("test", "ood"))
    paths, is_ood = known + unknown, np.repeat([False, True], [len(known), len(unknown)])

    model = timm.create_model("resnet18.a1_in1k", True, num_classes=len(training.classes))
    model.eval().requires_grad_(False)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    training_features = extract_features(model, transform, training.sources)
    head = LogisticRegression(max_iter=1000).fit(training_features.numpy(), training.labels)
    model.fc.weight.copy_(torch.tensor(head.coef_))
    model.fc.bias.copy_(torch.tensor(head.intercept_))
    features = extract_features(model, transform, paths)
    expected_labels = np.array(training.classes)[model.fc(features).argmax(1)]

    print(f"Energy: AUROC {100 * roc_auc_score(is_ood, EnergyBased.score(model.fc(features))):.1f}")
    baselines = {f"KNN, k={k}": KNN(None, k) for k in (1, 5, 50)}
    baselines |= {
        f"ViM, d={d}": ViM(None, d, model.fc.weight, model.fc.bias) for d in (64, 128, 256)
    }
    for name, baseline in baselines.items():
        baseline.fit_features(training_features, torch.tensor(training.labels))
        print(
            f"{name}: AUROC {100 * roc_auc_score(is_ood, baseline.predict_features(features)):.1f}"
        )

    options = {"classifier": model, "transform": transform, "class_names": training.classes}
    for name, changes in {"no backbone": {"backbone": None}, "default backbone": {}}.items():
        results = Detector.fit(task / "train", fine_tune=False, **options, **changes).predict(paths)
        auroc = 100 * roc_auc_score(is_ood, [result.ood_score for result in results])
        same_labels = expected_labels == [result.label for result in results]
        print(
            f"pnps, {name}: AUROC {auroc:.1f}, "
            f"false alarms {np.mean([x.unknown for x in results[: len(known)]]):.1%}, "
            f"the classifier's labels {same_labels.sum()} of {len(paths)}"
        )


if __name__ == "__main__":
    main()
