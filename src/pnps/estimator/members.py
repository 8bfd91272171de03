"""The default ensemble's members for a set of features, and the prior of each."""

from typing import Any, NamedTuple

from pnps.errors import PnpsError
from pnps.estimator.settings import LAYER_TAP_NAMES
from pnps.features import TrainingSet
from pnps.scorers.ensemble import ScorerEnsemble
from pnps.scorers.kernel_ridge import KernelRidgeScorer
from pnps.scorers.mahalanobis import MahalanobisScorer
from pnps.scorers.max_logit import MaxLogitScorer
from pnps.scorers.negative_label import NegativeLabelScorer
from pnps.scorers.patch_memory import PATCH_DISTANCES, PatchPeakScorer
from pnps.scorers.whitening import Whitening
from pnps.scorers.word_profile import WordProfileScorer
from pnps.scorers.words import WORD_INDICES, WORD_PROBABILITIES

PRIMARY_ENCODER, FINE_TUNED_ENCODER = "backbone", "finetuned"


class MemberPrior(NamedTuple):
    """What is assumed of a member before cross-validation."""

    score_weight: float
    """Hidden classes are only near-OOD, so the pull towards this weight guards far-OOD."""
    logit_weight: float
    deviation: float
    """The standard deviation of its logit among known images."""
    uses_names: bool = False
    is_tunable: bool = True
    """False if its encoder has been trained on the classes that cross-validation hides."""


# Beside a text encoder's members, 12 lets 7% of other garments pass as shoes. Without those, the
# other members keep a tenth of the weight, which costs under 2 AUROC on synthetic defects.
_DEFECT_WEIGHT, _DEFECT_WEIGHT_WITHOUT_TEXTS = 4.0, 12.0
# Chosen with `benchmarks/drawn_tasks.py`.
PRIORS = {
    "kernel": MemberPrior(0.5, 4.0, 0.2),
    "identity": MemberPrior(0.1, 0.0, 0.2),
    "cosine_kernel": MemberPrior(0.3, 4.0, 0.2),
    "layer_kernel": MemberPrior(0.45, 3.0, 0.2),
    "layer_distance": MemberPrior(0.2, 0.0, 0.15),
    "profile": MemberPrior(0.2, 3.0, 0.15),
    "vocabulary": MemberPrior(0.3, 70.0, 0.02, uses_names=True),
    "rivals": MemberPrior(0.2, 10.0, 0.04, uses_names=True),
    "defects": MemberPrior(_DEFECT_WEIGHT, 0.0, 0.1, is_tunable=False),
    "logits": MemberPrior(0.3, 0.0, 1.0, is_tunable=False),
}
_TRAINED_ENCODERS = ("classifier", FINE_TUNED_ENCODER)
_EMBEDDING_SHRINKAGE, _LAYER_SHRINKAGE = 0.7, 0.3
_MAX_LAYER_CENTRES = 2500


def build_ensemble(
    training_set: TrainingSet, has_class_names: bool, without: tuple[str, ...]
) -> tuple[ScorerEnsemble, list[MemberPrior]]:
    """Return the unfitted ensemble for the features of `training_set`, and each member's prior.

    Raises:
        PnpsError: `without` leaves no member.
    """
    members: dict[str, Any] = {}
    transforms: list[Whitening] = []
    if training_set.texts is not None and has_class_names:
        members["vocabulary"] = NegativeLabelScorer()
        members["rivals"] = NegativeLabelScorer(similarity="matches", inverse_temperature=60.0)
    if training_set.texts is not None and len(training_set.labels):
        members["profile"] = WordProfileScorer()
    for feature in training_set.features if len(training_set.labels) else ():
        encoder, _, kind = feature.rpartition(".")
        prefix = "" if encoder == PRIMARY_ENCODER else f"{encoder}."
        if feature == PATCH_DISTANCES:
            members["defects"] = PatchPeakScorer()
        elif kind == "logits":
            members[f"{prefix}logits"] = MaxLogitScorer(features=[feature])
        elif kind == "embedding":
            transforms.append(whitening := _build_embedding_whitening(training_set, encoder))
            inputs = list(whitening.output_features)
            members[f"{prefix}kernel"] = KernelRidgeScorer(
                features=inputs, kernel="rational_quadratic"
            )
            members[f"{prefix}identity"] = MahalanobisScorer(features=inputs)
            if not whitening.config["discriminant"] and training_set.class_count > 1:
                members[f"{prefix}cosine_kernel"] = KernelRidgeScorer(features=inputs)
        elif kind == "layers" and (taps := [x for x in LAYER_TAP_NAMES if x not in without]):
            inputs = [f"{encoder}.{name}_whitened" for name in taps]
            transforms += [
                Whitening(features=[feature], output=output, tap=tap, shrinkage=_LAYER_SHRINKAGE)
                for tap, output in zip(map(LAYER_TAP_NAMES.index, taps), inputs, strict=True)
            ]
            # A single class lies at the centre, so its cosines carry no information.
            kernel = "cosine" if training_set.class_count > 1 else "rational_quadratic"
            members[f"{prefix}layer_kernel"] = KernelRidgeScorer(
                features=inputs, kernel=kernel, max_centres=_MAX_LAYER_CENTRES
            )
            members[f"{prefix}layer_distance"] = MahalanobisScorer(features=inputs[:3])
    # Training shrinks the fine-tuned encoder's classes, which distances suffer from most.
    unused = {f"{FINE_TUNED_ENCODER}.{kind}" for kind in ("identity", "layer_distance")}
    members = {
        k: x for k, x in members.items() if k.rpartition(".")[2] not in without and k not in unused
    }
    if not members:
        raise PnpsError(f"auto.without={list(without)} leaves no scorer. Remove a name from it.")
    used = {name for member in members.values() for name in member.required_features}
    transforms = [transform for transform in transforms if transform.config["output"] in used]
    priors = {name: _get_prior(name) for name in members}
    if "defects" in priors and training_set.texts is None:
        priors["defects"] = priors["defects"]._replace(score_weight=_DEFECT_WEIGHT_WITHOUT_TEXTS)
    return ScorerEnsemble(members, transforms), list(priors.values())


def _build_embedding_whitening(training_set: TrainingSet, encoder: str) -> Whitening:
    pooled = f"{encoder}.pooled"
    features = [pooled if pooled in training_set.features else f"{encoder}.embedding"]
    discriminant = encoder == PRIMARY_ENCODER and training_set.texts is not None
    return Whitening(
        features=features + [WORD_INDICES, WORD_PROBABILITIES] * discriminant,
        output=f"{encoder}.whitened",
        shrinkage=_EMBEDDING_SHRINKAGE,
        discriminant=discriminant,
    )


def _get_prior(member_name: str) -> MemberPrior:
    encoder, _, kind = member_name.rpartition(".")
    return PRIORS[kind]._replace(is_tunable=False) if encoder in _TRAINED_ENCODERS else PRIORS[kind]
