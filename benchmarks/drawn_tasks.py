"""Measure the default method on tasks drawn from datasets, and choose its constants without them.

    python benchmarks/drawn_tasks.py DATASET... [--tasks 100] [--scenario NAME] [--select]

Each task draws its known classes, their number, and the images a class. The other classes and the
dataset's ood/ images are OOD. Fine-tuning is off, and features come from the cache after one run.
--select weighs each fitted ensemble again under every candidate, chooses the best candidate with
one dataset left out at a time, and reports the figures of the dataset that was left out.
"""

import argparse
import logging
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from PIL import Image

from pnps import Detector
from pnps.estimator import tuning
from pnps.images import find_images
from pnps.metrics import compute_detection_metrics
from pnps.scorers.pipeline import add_transform_outputs, score_features

SCENARIOS = ("plain", "two-classes", "five-images", "bursts", "add", "wrong-labels")
MAX_CLASSES, MAX_MEASURED_IMAGES = 20, 300
SETTINGS = {"class_offsets": (0, 0.7), "class_scaling": (0, 1), "prior_strength": (0.1, 2.5)}


def draw_task(dataset, random, scenario):
    """Return training paths and labels, known paths, and OOD paths."""
    names = random.permutation(sorted(path.name for path in (dataset / "train").iterdir()))
    class_count = random.integers(3, min(len(names) - 1, MAX_CLASSES) + 1)
    class_count = 2 if scenario == "two-classes" else class_count
    image_count = {"five-images": 5, "bursts": 7}.get(scenario) or random.choice([10, 20, 40])
    paths, labels, known, ood = [], [], [], []
    for name in names[:class_count].tolist():
        images = random.permutation(list(find_images([dataset / "train" / name]))).tolist()
        paths += images[:image_count]
        labels += [name] * len(images[:image_count])
        known += find_images([dataset / "test" / name])
    for name in names[class_count : class_count + 10]:
        ood += find_images([dataset / "test" / name])
    ood += random.permutation(list(find_images([dataset / "ood"])))[: len(ood)].tolist()
    return (
        paths,
        labels,
        *(random.permutation(x)[:MAX_MEASURED_IMAGES].tolist() for x in (known, ood)),
    )


def crop_frame(path, random):
    """Return a frame of a burst: the image with up to 3% cut from each side."""
    with Image.open(path) as image:
        left, top, right, bottom = 0.03 * random.random(4) * (image.size * 2)
        box = left, top, image.width - right, image.height - bottom
        return image.convert("RGB").resize(image.size, box=box)


def fit_detector(paths, labels, random, scenario):
    """Return the detector, and further figures of the scenario."""
    if scenario == "bursts":
        frames = [crop_frame(path, random) for path in paths for _ in range(4)]
        return Detector.fit(frames, np.repeat(labels, 4).tolist(), fine_tune=False), {}
    if scenario == "add":
        start = labels.index(labels[-1])
        detector = Detector.fit(paths[:start], labels[:start], fine_tune=False)
        return detector.add(labels[-1], paths[start:]), {}
    if scenario != "wrong-labels":
        return Detector.fit(paths, labels, fine_tune=False), {}
    rows, noisy = random.permutation(len(paths))[: len(paths) // 10], list(labels)
    for row in rows:
        noisy[row] = str(random.choice(sorted(set(labels) - {labels[row]})))
    detector = Detector.fit(paths, noisy, fine_tune=False)
    listed, wrong = (
        set(detector.summary.suspect_labels),
        {str(Path(paths[x]).absolute()) for x in rows},
    )
    recall, share = len(listed & wrong) / len(wrong), len(listed - wrong) / len(paths)
    return detector, {"wrong labels listed": 100 * recall, "correct labels listed": 100 * share}


def extract_features(detector, paths):
    """Return the features of `paths`, with the outputs of the scorer's transforms."""
    scorer = detector.scorer
    features = detector.extractor.extract_features(paths, scorer.required_features).features
    for transform in scorer.transforms.values():
        features = add_transform_outputs(transform, features)
    return features


def measure_candidates(evidence, feature_sets):
    """Return each candidate's AUROC and FPR95, without fitting any member again."""
    learner, names = evidence.learner, evidence.ensemble.member_names
    candidates = {"default": learner}
    for name, values in SETTINGS.items():
        for value in values:
            settings = learner.settings.model_copy(update={name: value})
            candidates[f"{name}={value}"] = replace(learner, settings=settings)
    for name in names:
        trust = learner.trust * torch.tensor([member != name for member in names])
        candidates[f"without {name}"] = replace(learner, trust=trust)
    logits, figures = [evidence.ensemble.compute_member_logits(x) for x in feature_sets], {}
    for name, candidate in candidates.items():
        weights = replace(evidence, learner=candidate).fit_weights(evidence.is_trusted)[0]
        classes = [torch.arange(x.shape[1]).expand(len(x), -1) for x in logits]
        scores = [
            weights.compute_terms(*pair, 4).sum(1) for pair in zip(logits, classes, strict=True)
        ]
        metrics = compute_detection_metrics(*scores)
        figures[name] = metrics.auroc, metrics.fpr95
    return figures


def measure_task(dataset, seed, arguments):
    """Return the task's figures, and its candidates' if they are asked for."""
    random = np.random.default_rng([seed, *dataset.name.encode()])
    paths, labels, known, ood = draw_task(dataset, random, arguments.scenario)
    with patch.object(tuning, "weigh_ensemble", wraps=tuning.weigh_ensemble) as weigh:
        detector, figures = fit_detector(paths, labels, random, arguments.scenario)
    feature_sets = [extract_features(detector, x) for x in (known, ood)]
    scores = [score_features(detector.scorer.scorer, x).scores.numpy() for x in feature_sets]
    metrics = compute_detection_metrics(*scores)
    false_alarms, caught = (100 * np.mean(x > detector.threshold()) for x in scores)
    figures |= {"AUROC": metrics.auroc, "FPR95": metrics.fpr95, "false alarms": false_alarms}
    figures |= {"caught": caught, "guaranteed": 100 * detector.guarantees()}
    if interval := detector.summary.auroc_interval:
        figures["in the interval"] = 100 * (interval[0] <= metrics.auroc <= interval[1])
        figures["interval width"] = interval[1] - interval[0]
    evidence = weigh.call_args.args[0]
    return figures, measure_candidates(evidence, feature_sets) if arguments.select else {}


def average_rows(rows):
    """Return the mean of each key over the dictionaries that have it."""
    keys = dict.fromkeys(key for row in rows for key in row)
    return {key: np.mean([row[key] for row in rows if key in row], 0) for key in keys}


def print_selection(candidates):
    """Print each candidate's mean, and the result of choosing one without each dataset."""
    means = {dataset: average_rows(rows) for dataset, rows in candidates.items()}
    for name, (auroc, fpr95) in average_rows(list(means.values())).items():
        print(f"{name:28} {auroc:.2f} / {fpr95:.1f}")
    left_out = []
    for dataset, own in means.items():
        others = average_rows([row for name, row in means.items() if name != dataset])
        best = max(own, key=lambda name, others=others: others.get(name, [0])[0])
        left_out.append(own[best])
        print(f"without {dataset}, the choice is {best}: {own[best][0]:.2f} / {own[best][1]:.1f}")
    print("mean of the datasets left out: {:.2f} / {:.1f}".format(*np.mean(left_out, 0)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("datasets", nargs="+", type=Path)
    parser.add_argument("--tasks", type=int, default=100)
    parser.add_argument("--scenario", choices=SCENARIOS, default="plain")
    parser.add_argument("--select", action="store_true")
    arguments, figures, candidates = parser.parse_args(), defaultdict(list), defaultdict(list)
    logging.disable(logging.WARNING)
    for index in range(arguments.tasks):
        seed, position = divmod(index, len(arguments.datasets))
        dataset = arguments.datasets[position]
        task_figures, task_candidates = measure_task(dataset, seed, arguments)
        figures[dataset.name].append(task_figures)
        candidates[dataset.name].append(task_candidates)
    figures["all"] = [row for rows in figures.values() for row in rows]
    for name, rows in figures.items():
        print(f"{name:10}", ", ".join(f"{key} {x:.1f}" for key, x in average_rows(rows).items()))
    if arguments.select:
        print_selection(candidates)


if __name__ == "__main__":
    main()
