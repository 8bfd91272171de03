"""A detector's computation for one image, as a module that torch can trace."""

from typing import Literal

import numpy as np
import torch
from torch import Tensor, nn

from pnps.calibration import ConformalCalibrator
from pnps.detector import Detector
from pnps.encoders.feature_cache import is_patch_feature
from pnps.features import Features
from pnps.images.pixels import Preprocessing


class CalibratorModule(nn.Module):
    """Looks up a calibrator's p-values and thresholds at one false-alarm rate."""

    def __init__(self, calibrator: ConformalCalibrator, rate: float, class_count: int) -> None:
        super().__init__()
        labels = range(class_count)
        references = [calibrator.get_reference(rate, label) for label in labels]
        # Each distinct calibration set is one segment, which starts at its offset. An infinite
        # score gives it the length of its table.
        segments = list(dict.fromkeys(references))
        lengths = [len(segment.p_value_table) for segment in segments]
        offsets = np.cumsum([0, *lengths[:-1]])
        scores = np.concatenate([np.append(segment.scores, [np.inf]) for segment in segments])
        p_values = np.concatenate([segment.p_value_table for segment in segments])
        self.scores = nn.Buffer(torch.tensor(scores).float())
        self.p_values = nn.Buffer(torch.tensor(p_values).float())
        self.score_offsets = nn.Buffer(torch.tensor(offsets.repeat(lengths)))
        self.offsets = nn.Buffer(torch.tensor([offsets[segments.index(x)] for x in references]))
        thresholds = torch.tensor([calibrator.get_threshold(rate, label) for label in labels])
        guarantees = torch.tensor([calibrator.guarantees_rate(rate, label) for label in labels])
        self.thresholds, self.guarantees = nn.Buffer(thresholds), nn.Buffer(guarantees)

    def forward(self, labels: Tensor, scores: Tensor) -> tuple[Tensor, Tensor]:
        """Return the (1,) p-value and flag for a (1,) label and score."""
        offset = self.offsets[labels]
        rank = ((self.score_offsets == offset) & (self.scores < scores)).long().sum()
        p_value = self.p_values[offset + rank].where(self.guarantees[labels], torch.nan)
        return p_value, scores > self.thresholds[labels]


class DetectorModule(nn.Module):
    """Maps one (size, size, 3) uint8 tensor for each of `inputs` to the outputs of the export."""

    def __init__(
        self, detector: Detector, precision: Literal["auto", "float32"], rate: float
    ) -> None:
        super().__init__()
        self.scorer, self.has_anomaly_maps = detector.scorer, detector.has_anomaly_maps
        self.calibrator = CalibratorModule(detector.calibrator, rate, len(detector.classes))
        self.encoders = nn.ModuleList()
        self.inputs: dict[str, Preprocessing] = {}
        self.routes: list[tuple[str, list[str], int]] = []
        """Each encoder's name, the feature kinds that the scorer reads, and its input's index."""
        required_features = self.scorer.required_features
        for name, encoder in detector.extractor.encoders.items():
            kinds = [x for x in encoder.feature_names if f"{name}.{x}" in required_features]
            if not kinds:
                continue
            if (preprocessing := encoder.get_preprocessing()) not in self.inputs.values():
                self.inputs[f"image_{name}" if self.inputs else "image"] = preprocessing
            self.encoders.append(encoder.build_export_module(precision))
            self.routes.append((name, kinds, list(self.inputs.values()).index(preprocessing)))

    def encode_images(self, *images: Tensor) -> Features:
        """Return the features of one image, with the outputs of the scorer's transforms."""
        columns = {}
        for encoder, (name, kinds, index) in zip(self.encoders, self.routes, strict=True):
            outputs = encoder(images[index][None], kinds)
            for kind in kinds:  # `FeatureExtractor` rounds patches to float16.
                column = outputs[kind].half() if is_patch_feature(kind) else outputs[kind]
                columns[f"{name}.{kind}"] = column.float()
        return self.scorer.transform_features(Features(columns))

    def forward(self, *images: Tensor) -> dict[str, Tensor]:
        features = self.encode_images(*images)
        logits, scores = self.scorer(features)
        confidences, labels = logits.float().softmax(1).max(1)
        p_values, flags = self.calibrator(labels, scores.float())
        outputs = {"label": labels, "ood_score": scores.float(), "p_value": p_values}
        outputs |= {"unknown": flags, "confidence": confidences}
        if terms := self.scorer.compute_contributions(features):
            outputs["contributions"] = torch.stack(list(terms.values()), 1).float()
        if self.has_anomaly_maps:
            outputs["anomaly_map"] = self.scorer.compute_anomaly_maps(features).float()
        return {name: output[0] for name, output in outputs.items()}
