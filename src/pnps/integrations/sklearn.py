"""`pnps.estimator.Estimator` as a scikit-learn classifier, on any embeddings."""

import json
import os
import warnings
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from safetensors import safe_open
from safetensors.torch import save_file
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.metrics import accuracy_score
from sklearn.utils import check_array, check_consistent_length, check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from pnps.calibration import ConformalCalibrator, count_required_groups, validate_false_alarm_rate
from pnps.calibration.groups import ImageGroups, detect_groups
from pnps.detector.serialization import flatten_state, unflatten_state
from pnps.errors import InvalidValueError
from pnps.estimator import CalibrationSet, Estimator
from pnps.estimator.tuning import ValidatedScorer
from pnps.features import ComponentState, Features, ScorerOutput, TrainingSet
from pnps.manifest import translate_read_errors
from pnps.scorers.pipeline import CLASSIFIER_LOGITS, ScorerPipeline, score_features
from pnps.storage import write_atomically

MAX_FEATURES = 8192  # Whitening takes memory quadratic in the columns, and cubic time.
_EMBEDDING = "backbone.embedding"


class UnknownGuard(ClassifierMixin, BaseEstimator):
    """`UnknownGuard(false_alarm_rate=0.05, random_state=0)` flags the rows of other classes.

    The methods share these arguments, and raise `ValueError` for an invalid one.

    Args:
        X: (n, d) embeddings.
        logits: A classifier's (n, C) logits in the order of the sorted labels, or (n,) for two
            classes. Pass them to every method, or to none.
        groups: The video, visit or patient of each row.
    """

    def __init__(self, false_alarm_rate: float = 0.05, *, random_state: Any = 0) -> None:
        self.false_alarm_rate, self.random_state = false_alarm_rate, random_state

    def fit(self, X: Any, y: Any, logits: Any = None, groups: Any = None) -> Self:
        """Set `classes_`, and `signals_`: each scorer's share in the score, in percent."""
        estimator = Estimator(false_alarm_rate=validate_false_alarm_rate(self.false_alarm_rate))
        rows, targets = validate_data(self, X, y, dtype=np.float64, ensure_min_samples=2)
        check_classification_targets(targets)
        if rows.shape[1] > MAX_FEATURES:
            raise InvalidValueError(f"X has over {MAX_FEATURES:,} columns. Reduce them with PCA.")
        self.classes_, labels = np.unique(targets, return_inverse=True)
        # The estimator works in float32, which rows of a large offset or tiny scale would exceed.
        self.centre_, self.scale_ = rows.mean(0), float(np.sqrt(rows.var(0).sum())) or 1.0
        features = Features({k: v.float() for k, v in self._build_features(rows, logits).items()})
        fine_groups, blocks = _detect_row_groups(features, labels, groups)
        seed = int(check_random_state(self.random_state).randint(2**31 - 1))
        columns = torch.tensor(labels), torch.tensor(blocks), torch.arange(len(self.classes_))
        result = estimator.fit(TrainingSet(features, *columns, seed), fine_groups)
        # In float64, a row's output does not depend on the other rows of its batch.
        classifier_columns = range(0 if logits is None else len(self.classes_))
        self.scorer_ = ScorerPipeline({}, result.scorer, classifier_columns).double()
        shares, self.calibrator_ = result.validation.member_shares, result.calibrator
        self.signals_ = {name.rpartition(".")[2]: share for name, share in shares.items()}
        return self

    def calibrate(self, X: Any, logits: Any = None, groups: Any = None) -> Self:
        """Set the threshold from known rows that neither `fit` nor the network has seen."""
        features, class_count = self._validate_inputs(X, logits), len(self.classes_)
        labels = score_features(self.scorer_, features).logits.argmax(1).numpy()
        rows = CalibrationSet(
            features, _detect_row_groups(features, labels, groups)[0], class_count
        )
        no_rows, scorer = torch.arange(0), ValidatedScorer(self.scorer_)
        empty_set = TrainingSet(Features({}), no_rows, no_rows, torch.arange(class_count))
        result = Estimator(self.scorer_).calibrate_scorer(scorer, empty_set, no_rows.numpy(), rows)
        self.calibrator_ = result.calibrator
        return self

    def predict(self, X: Any, logits: Any = None) -> np.ndarray:
        """Return the class with the highest of `logits`, or without them the nearest class."""
        indices = self._score_rows(X, logits).logits.argmax(1).numpy()
        return self.classes_[indices]

    def predict_proba(self, X: Any, logits: Any = None) -> np.ndarray:
        """Return the (n, C) probabilities among the known classes."""
        return self._score_rows(X, logits).logits.softmax(1).numpy()

    def score(self, X: Any, y: Any, sample_weight: Any = None, logits: Any = None) -> float:
        """Return the accuracy of `predict`."""
        return float(accuracy_score(y, self.predict(X, logits), sample_weight=sample_weight))

    def ood_score(self, X: Any, logits: Any = None) -> np.ndarray:
        """Return (n,) scores, which are higher for rows that are more likely OOD."""
        return self._score_rows(X, logits).scores.float().numpy()

    def p_value(self, X: Any, logits: Any = None) -> np.ndarray:
        """Return the fraction of known rows that score as high, or NaN without a guarantee."""
        scores, rate = self.ood_score(X, logits), validate_false_alarm_rate(self.false_alarm_rate)
        return self.calibrator_.compute_p_values(scores, rate)

    def is_unknown(self, X: Any, logits: Any = None) -> np.ndarray:
        """Return (n,) flags. A new `false_alarm_rate` needs no new `fit`."""
        scores, rate = self.ood_score(X, logits), validate_false_alarm_rate(self.false_alarm_rate)
        threshold = self.calibrator_.get_threshold(rate)
        if not self.calibrator_.guarantees_rate(rate):
            message = (
                f"false_alarm_rate={rate:g} is not guaranteed. Call calibrate on at least "
                f"{count_required_groups(rate)} known rows from separate groups."
            )
            if np.isnan(threshold):
                raise InvalidValueError(message)
            warnings.warn(message, stacklevel=2)
        return scores > np.float64(threshold)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the fitted guard atomically, as one safetensors file."""
        check_is_fitted(self)
        seed = self.random_state if isinstance(self.random_state, int | np.integer) else None
        config: dict[str, Any] = {"false_alarm_rate": self.false_alarm_rate, "random_state": seed}
        config |= {"classes": self.classes_, "class_dtype": self.classes_.dtype.str}
        config |= {"centre": self.centre_, "scale": self.scale_, "signals": self.signals_}
        config["feature_names"] = getattr(self, "feature_names_in_", None)
        config["calibrator"] = self.calibrator_.to_json()
        children = {"scorer": self.scorer_.get_state()}
        tree, tensors = flatten_state(ComponentState("guard", 1, config, children=children))
        metadata = {"guard": json.dumps(tree, default=lambda array: array.tolist())}
        with write_atomically(Path(path)) as temporary_path:
            copies = {name: tensor.contiguous().clone() for name, tensor in tensors.items()}
            save_file(copies, temporary_path, metadata)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Return the guard that `save` wrote to `path`, or raise `PnpsError`."""
        with translate_read_errors(Path(path)), safe_open(path, "pt") as file:
            tensors = {name: file.get_tensor(name).clone() for name in file.offset_keys()}
            state = unflatten_state(json.loads(file.metadata()["guard"]), tensors)
            config = state.config
            guard = cls(config["false_alarm_rate"], random_state=config["random_state"])
            guard.classes_ = np.array(config["classes"], config["class_dtype"])
            guard.centre_, guard.scale_ = np.array(config["centre"]), config["scale"]
            guard.signals_, guard.n_features_in_ = config["signals"], len(guard.centre_)
            if config["feature_names"]:
                guard.feature_names_in_ = np.array(config["feature_names"], object)
            guard.calibrator_ = ConformalCalibrator.from_json(config["calibrator"])
            guard.scorer_ = ScorerPipeline.from_state(state.children["scorer"])
        return guard

    def _build_features(self, rows: np.ndarray, logits: Any) -> Features:
        features = Features({_EMBEDDING: torch.tensor((rows - self.centre_) / self.scale_)})
        if logits is None:
            return features
        logits = check_array(logits, dtype=np.float64, ensure_2d=False, input_name="logits")
        if logits.ndim == 1 and len(self.classes_) == 2:
            logits = np.stack([-logits, logits], 1) / 2
        if logits.shape != (expected := (len(rows), len(self.classes_))):
            raise InvalidValueError(f"logits has the shape {logits.shape}, expected {expected}.")
        return features | {CLASSIFIER_LOGITS: torch.tensor(np.ascontiguousarray(logits))}

    def _validate_inputs(self, X: Any, logits: Any) -> Features:
        check_is_fitted(self)
        if (logits is not None) != bool(self.scorer_.classifier_columns):
            raise InvalidValueError("Only one of fit and this call has logits. Pass them to both.")
        return self._build_features(validate_data(self, X, dtype=np.float64, reset=False), logits)

    def _score_rows(self, X: Any, logits: Any) -> ScorerOutput:
        features = self._validate_inputs(X, logits)
        return score_features(self.scorer_, features)


def _detect_row_groups(features: Features, labels: np.ndarray, groups: Any) -> ImageGroups:
    check_consistent_length(labels, groups)
    group_ids = [] if groups is None else ["" if x is None or x != x else str(x) for x in groups]
    return detect_groups(features[_EMBEDDING].numpy(), labels, group_ids)
