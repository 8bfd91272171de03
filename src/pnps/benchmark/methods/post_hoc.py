"""The baselines of pytorch-ood. All but MCM read one logistic regression on the embeddings."""

from collections.abc import Callable, Iterable
from functools import partial
from itertools import batched

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from pnps.benchmark.methods.towers import load_tower, measure_pass_seconds
from pnps.benchmark.trial import Method, Scores, Trial
from pnps.progress import track_progress

INVERSE_PENALTY = 100.0  # scikit-learn's C. Unit vectors need large weights.
ODIN_TEMPERATURE, ODIN_STEP = 1000.0, 0.0014
_HEAD_METHOD_NAMES = ("msp", "maxlogit", "energy", "gradnorm", "react", "vim", "knn", "fdbd", "rmd")


def minimize_loss(compute_loss: Callable[[], Tensor], parameters: Iterable[nn.Parameter]) -> None:
    """Minimise with 100 iterations of L-BFGS."""
    optimizer = torch.optim.LBFGS(
        parameters, 1, 100, history_size=10, line_search_fn="strong_wolfe"
    )

    def compute_gradients() -> Tensor:
        optimizer.zero_grad()
        (loss := compute_loss()).backward()
        return loss

    optimizer.step(compute_gradients)


def compute_head_loss(head: nn.Linear, logits: Tensor, labels: Tensor) -> Tensor:
    """Return the summed cross-entropy plus the L2 penalty, as scikit-learn defines them."""
    penalty = head.weight.square().sum() / (2 * INVERSE_PENALTY)
    return cross_entropy(logits, labels, reduction="sum") + penalty


def fit_head(trial: Trial) -> nn.Linear:
    """Return a frozen logistic regression on the training images, which is fitted only once."""
    vectors, head = trial.train.vectors, nn.Linear(trial.train.vectors.shape[1], len(trial.classes))

    def fit_weights() -> tuple[Tensor, Tensor]:
        for parameter in head.parameters():
            nn.init.zeros_(parameter)
        # The bias has no penalty, so centering keeps the optimum, and converges sooner.
        centered = vectors - vectors.mean(0)
        minimize_loss(
            lambda: compute_head_loss(head, head(centered), trial.labels), head.parameters()
        )
        return head.weight, head.bias - head.weight @ vectors.mean(0)

    head.weight.data, head.bias.data = trial.run_stage("head", fit_weights)
    return head.requires_grad_(False)


def run_head_method(name: str, trial: Trial) -> Scores:
    """Score with one of `_HEAD_METHOD_NAMES`."""
    from pytorch_ood import detector as ood

    class LowMemoryFdbd(ood.fDBD):
        def _precompute_denom_matrix(self) -> None:
            # The library builds a (C, C, d) tensor, which takes 3 GB for 1,000 classes.
            self._denom_matrix = torch.cdist(head.weight, head.weight).fill_diagonal_(1)

    head, train, labels = fit_head(trial), trial.train.vectors, trial.labels
    logits = head(vectors := trial.images.vectors)
    match name:
        case "msp":  # In float32, a confident softmax rounds to 1, and the scores tie.
            return logits, ood.MaxSoftmax.score(logits.double())
        case "maxlogit" | "energy":
            return logits, (ood.EnergyBased if name == "energy" else ood.MaxLogit).score(logits)
        case "gradnorm":
            return logits, ood.GradNorm(head, lambda key: key == "weight").predict(vectors)
        case "react":
            (detector := ood.ReAct(None, head, percentile=0.9)).fit_feature_maps(train, labels)
            return logits, detector.predict_feature_maps(vectors)
        case "vim":  # With as many dimensions as training images, those would have no residual.
            detector = ood.ViM(None, min(256, min(train.shape) // 2), head.weight, head.bias)
        case "knn":  # k = 50 is for 500 images a class. With 40, k = 1 beat k = 4 by 6 AUROC.
            detector = ood.KNN(None, 50 if labels.bincount().min() >= 500 else 1)
        case _:
            detector = LowMemoryFdbd(None, head) if name == "fdbd" else ood.RMD(None)
    detector.fit_features(train, labels)
    return logits, detector.predict_features(vectors)


def run_mcm(trial: Trial) -> Scores:
    """Score with MCM (Ming et al., 2022)."""
    from pytorch_ood.detector import MCM

    vectors, texts = trial.images.vectors, trial.texts
    return vectors @ texts.T, MCM(None, texts).predict_features(vectors)


def run_odin(trial: Trial) -> Scores:
    """Score with ODIN (Liang et al., 2018), with gradients through the whole vision tower."""
    from pytorch_ood.detector import ODIN

    extractor, head = trial.shared_extractor, fit_head(trial)
    logits, tower = head(trial.images.vectors), load_tower(extractor, "vision")
    model = nn.ModuleList([head.to(extractor.device)])
    # The published step is for pixels from 0 to 1.
    model.forward = lambda pixels: head(tower(pixels * 255, ())["embedding"])
    detector, scores = ODIN(model, eps=ODIN_STEP, temperature=ODIN_TEMPERATURE), []
    paths = track_progress(trial.image_files, "Perturbing images", len(logits))
    for batch in batched(paths, 2, strict=False):
        pixels = np.stack([extractor.load_pixels(path, "backbone") for path in batch])
        scores.append(detector.predict(torch.from_numpy(pixels) / 255).cpu())
    return logits, torch.cat(scores)


def _estimate_odin_seconds(trial: Trial) -> float:
    return 3 * len(trial.image_files) * measure_pass_seconds(trial.shared_extractor, "vision")


METHODS = (
    *(Method(name, partial(run_head_method, name), (), False) for name in _HEAD_METHOD_NAMES),
    Method("mcm", run_mcm, ("descriptions",), False),
    Method("odin", run_odin, (), False, estimate_seconds=_estimate_odin_seconds),
)
