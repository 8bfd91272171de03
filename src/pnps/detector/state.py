"""Everything that a detector knows, and its conversion to and from the saved form."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from pnps.calibration import ConformalCalibrator
from pnps.detector.image_set import ImageSet
from pnps.detector.serialization import flatten_state
from pnps.detector.settings import Settings
from pnps.detector.summary import HistoryEntry, Summary
from pnps.encoders import ENCODERS, relocate_checkpoint
from pnps.errors import PnpsError
from pnps.estimator import CalibrationScores
from pnps.features import ComponentState, Encoder
from pnps.images import PixelRanges
from pnps.manifest import IMAGE_SET_NAMES
from pnps.prompts import Descriptions
from pnps.scorers import SCORERS
from pnps.scorers.pipeline import ScorerPipeline

_PLAIN_FIELDS = ("calibrated_class_count", "scores_with_descriptions", "fine_tuning_hashes")


@dataclass(frozen=True)
class DetectorState:
    """An immutable detector. An operation returns a new state."""

    settings: Settings
    encoders: Mapping[str, Encoder]
    pixel_ranges: PixelRanges
    descriptions: Descriptions
    scorer: ScorerPipeline
    calibrator: ConformalCalibrator = field(default_factory=ConformalCalibrator)
    base_scores: CalibrationScores = field(default_factory=CalibrationScores.create_empty)
    """The calibration scores before adaptation."""
    training: ImageSet = field(default_factory=ImageSet)
    outliers: ImageSet = field(default_factory=ImageSet)
    calibration: ImageSet = field(default_factory=ImageSet)
    unlabelled: ImageSet = field(default_factory=ImageSet)
    calibrated_class_count: int = 0
    """The number of first classes that existed when `calibration` was given."""
    scores_with_descriptions: bool = True
    """False if the described features were chosen with the images that set the threshold."""
    fine_tuning_hashes: tuple[str, ...] = ()
    """The content hashes of the images that the fine-tuned encoder was trained on."""
    summary: Summary = field(default_factory=Summary)
    history: tuple[HistoryEntry, ...] = ()

    @property
    def classes(self) -> tuple[str, ...]:
        """The class names, in the order of the logits."""
        return tuple(entry.name for entry in self.descriptions.classes)

    @cached_property
    def detector_id(self) -> str:
        """A hash of everything that determines a result, which excludes times and local paths."""
        children = self._get_components()
        for name, encoder in children["encoders"].children.items():
            revision = encoder.config.get("checkpoint", {}).get("revision")
            children[name] = replace(encoder, config={**encoder.config, "checkpoint": revision})
        del children["encoders"]
        config = [self.classes, self.settings.false_alarm_rate, asdict(self.pixel_ranges)]
        tree, tensors = flatten_state(ComponentState("id", 1, {"config": config}, {}, children))
        hasher = hashlib.sha256(json.dumps(tree, sort_keys=True).encode())
        for _, tensor in sorted(tensors.items()):
            hasher.update(tensor.cpu().contiguous().flatten().view(torch.uint8).numpy())
        return hasher.hexdigest()[:16]

    def record_operation(self, operation: str, images: ImageSet, detail: str = "") -> DetectorState:
        """Return the state with one more history entry."""
        return replace(
            self, history=(*self.history, HistoryEntry.create(operation, images, detail))
        )

    def update_summary(self, **changes: Any) -> DetectorState:
        """Return the state with other values in its summary."""
        return replace(self, summary=self.summary.model_copy(update=changes))

    def to_component(self) -> ComponentState:
        """Return the tree that format 2 stores."""
        config = {name: getattr(self, name) for name in _PLAIN_FIELDS} | {
            "settings": self.settings.model_dump(mode="json"),
            "summary": self.summary.model_dump(mode="json"),
            "descriptions": self.descriptions.model_dump(mode="json"),
            "history": [entry.model_dump() for entry in self.history],
            "pixel_ranges": asdict(self.pixel_ranges),
        }
        children = self._get_components() | {"base_scores": self.base_scores.get_state()}
        children |= {name: getattr(self, name).get_state() for name in IMAGE_SET_NAMES}
        return ComponentState("detector", config=config, children=children)

    @classmethod
    def from_component(cls, state: ComponentState, backbone: str | None = None) -> DetectorState:
        """Invert `to_component`. `backbone` lists the new directories of backbones that moved."""
        config, children = state.config, state.children
        fields: dict[str, Any] = {name: config[name] for name in _PLAIN_FIELDS}
        fields |= {name: ImageSet.from_state(children[name]) for name in IMAGE_SET_NAMES}
        return cls(
            settings=Settings.model_validate(config["settings"]),
            encoders=load_encoders(children["encoders"].children, backbone),
            pixel_ranges=PixelRanges(**config["pixel_ranges"]),
            descriptions=Descriptions.model_validate(config["descriptions"]),
            scorer=SCORERS.load_component(children["scorer"]),
            calibrator=ConformalCalibrator.from_json(dict(children["calibrator"].config)),
            base_scores=CalibrationScores.from_state(children["base_scores"]),
            summary=Summary.model_validate(config["summary"]),
            history=tuple(map(HistoryEntry.model_validate, config["history"])),
            **fields,
        )

    def _get_components(self) -> dict[str, ComponentState]:
        encoders = {name: encoder.get_state() for name, encoder in self.encoders.items()}
        return {
            "encoders": ComponentState("encoders", children=encoders),
            "scorer": self.scorer.get_state(),
            "calibrator": ComponentState("conformal", config=self.calibrator.to_json()),
        }


def split_backbone_names(backbone: str | None) -> list[str]:
    """Return the names in a comma-separated list. An existing path is one name."""
    if backbone is None or Path(backbone).is_dir():
        return [backbone] if backbone else []
    return [
        name.strip() for name in backbone.split(",") if name.strip().lower() not in ("", "none")
    ]


def load_encoders(states: Mapping[str, ComponentState], backbone: str | None) -> dict[str, Encoder]:
    """Rebuild encoders. `backbone` lists the backbones' directories in their original order."""
    names = sorted(name for name in states if name.startswith("backbone"))
    directories = split_backbone_names(backbone)
    if directories and len(directories) != len(names):
        raise PnpsError(
            f"backbone={backbone!r} names {len(directories)} models, and the detector has "
            f"{len(names)}. List them as for `fit`, or leave the option out."
        )
    moved = dict(zip(names, directories, strict=False))
    return {
        name: ENCODERS.load_component(relocate_checkpoint(state, moved.get(name)))
        for name, state in states.items()
    }
