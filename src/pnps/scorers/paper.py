"""The paper's method (PNPS) as a scorer: phase 2's logits, refined by phase 3's graph."""

from dataclasses import asdict, replace
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from pnps.alignment import (
    Alignment,
    AlignmentSettings,
    compute_positive_logits,
    cross_fit_alignment,
    select_prompts,
)
from pnps.calibration.folds import assign_folds
from pnps.features import ComponentState, Features, ScorerOutput, TrainingSet
from pnps.graph import GraphModel, GraphSettings, compute_energy, fit_graph_model
from pnps.prompts import Prompts

FOLD_COUNT = 3
# Untrained positive prompts match images worse than the plain prompt does. Averaging the two added
# 0.8 points of accuracy on held-out cifar100 training images, at one image a class.
UNTRAINED_PLAIN_WEIGHT = 0.5
PROMPT_KEYS = ("plain", "positive", "pairs", "negative")


class PaperScorer(nn.Module):
    """Class logits and an energy score from an image's embedding and its patches.

    Fitted on no image, it scores by the prompts alone. It ignores OOD examples.
    """

    version = 1

    def __init__(
        self,
        prompts: Prompts,
        alignment: AlignmentSettings,
        graph: GraphSettings,
        encoder_name: str = "backbone",
    ) -> None:
        super().__init__()
        self.prompts = select_prompts(prompts, alignment)
        self.alignment_settings, self.graph_settings = alignment, graph
        self.encoder_name, self.is_fitted = encoder_name, False
        self.alignment = Alignment(prompts.positive.shape[-1]).requires_grad_(False)
        self.plain_weight: Tensor = nn.Buffer(torch.zeros(()))
        self.tuned_prompts: Tensor = nn.Buffer(self._project_prompts(self.alignment))
        # The median score of known images after phase 2, and after phase 3.
        self.median_scores: Tensor = nn.Buffer(torch.zeros(2))
        # torch.export reserves the attribute name `graph`.
        self.graph_model: GraphModel | None = None
        self.eval()

    @property
    def required_features(self) -> tuple[str, ...]:
        """The embedding, and the patches if the scorer has a graph or `fit` may train one."""
        may_train_graph = not self.is_fitted and self.graph_settings.score == "graph"
        names = ["embedding", "patches"] if self.graph_model or may_train_graph else ["embedding"]
        return tuple(f"{self.encoder_name}.{name}" for name in names)

    def fit(self, training_set: TrainingSet) -> Self:
        """Return a new scorer with phases 2 and 3 trained on `training_set`."""
        settings, name = (self.alignment_settings, self.graph_settings), self.encoder_name
        scorer = type(self)(self.prompts, *settings, name)
        scorer.is_fitted = True
        known = training_set.select_rows(training_set.labels >= 0)
        labels, seed, device = known.labels, known.seed, known.device
        folds = _assign_inner_folds(known) if len(labels) else labels
        scorer.plain_weight += UNTRAINED_PLAIN_WEIGHT * (folds < 0).all()
        prompts = scorer._blend_prompts()
        if not len(labels):
            scorer.alignment.initialise_image_matrix(prompts.positive)
            scorer.tuned_prompts = scorer._project_prompts(scorer.alignment)
            return scorer
        embeddings = known.features[f"{name}.embedding"].float()
        result = cross_fit_alignment(
            prompts, embeddings, labels, folds, settings[0], seed=seed, device=device
        )
        scorer.alignment = result.alignment
        scorer.tuned_prompts = scorer._project_prompts(result.alignment)
        logits = scorer.compute_aligned_logits(embeddings)
        for fold, alignment in result.fold_alignments.items():
            images = alignment.project_images(embeddings[folds == fold])
            positive = alignment.project_texts(prompts.positive)
            logits[folds == fold] = compute_positive_logits(
                images, positive, settings[0].temperature
            )
        scorer.median_scores[:] = self.compute_scores(logits).median()
        graph = self.graph_settings
        has_prototypes = graph.whitened_cosine and graph.prompt_nodes != "as_written"
        if graph.score == "graph" and (result.fold_alignments or has_prototypes):
            scorer.graph_model = GraphModel(self.prompts, graph, seed).requires_grad_(False)
            patches = known.features.select_names([f"{name}.patches"])
            logits = fit_graph_model(
                scorer.graph_model,
                lambda rows: patches.select_rows(rows)[f"{name}.patches"].float(),
                labels,
                folds,
                logits,
                lambda fold: scorer._project_prompts(result.fold_alignments[fold]).flatten(0, 1),
                seed=seed,
                device=device,
            )
            if len(logits):
                scorer.median_scores[1] = self.compute_scores(logits).median()
        return scorer.eval()

    def forward(self, features: Features) -> ScorerOutput:
        """Return f(G) and its energy (Eq. 17), or those of phase 2 if there is no graph."""
        logits = self.compute_aligned_logits(features[f"{self.encoder_name}.embedding"])
        if self.graph_model is not None:
            patches = features[f"{self.encoder_name}.patches"].float()
            logits = self.graph_model(patches, self.tuned_prompts.flatten(0, 1), logits)
        return ScorerOutput(logits, self.compute_scores(logits))

    def compute_contributions(self, features: Features) -> dict[str, Tensor]:
        """Split each score's excess over the median known image's between phases 2 and 3."""
        logits = self.compute_aligned_logits(features[f"{self.encoder_name}.embedding"])
        excess = self.compute_scores(logits) - self.median_scores[0]
        if self.graph_model is None:
            return {"prompts": excess}
        return {"prompts": excess, "graph": self(features).scores - self.median_scores[1] - excess}

    def compute_aligned_logits(self, embeddings: Tensor) -> Tensor:
        """Return phase 2's (b, C) logits (Eq. 4) for image `embeddings` (b, d)."""
        images, positive = self.alignment.project_images(embeddings), self.get_tuned_prompts()[0]
        return compute_positive_logits(images, positive, self.alignment_settings.temperature)

    def compute_scores(self, logits: Tensor) -> Tensor:
        """Return the energy of `logits` (b, C) or, with score="mcm", minus the MCM score."""
        if self.graph_settings.score == "mcm":
            return -(logits * self.alignment_settings.temperature).softmax(1).amax(1)
        return compute_energy(logits)

    def get_tuned_prompts(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return the positive (C, N, d) and negative (P, N, d) prompts after W^T, and the pairs."""
        count = len(self.prompts.positive)
        return self.tuned_prompts[:count], self.tuned_prompts[count:], self.prompts.pairs

    def get_state(self) -> ComponentState:
        """Return the settings, the prompts before W^T, and the trained tensors."""
        sizes = self.graph_settings.resolve_sizes(len(self.prompts.positive))
        config = {
            "encoder_name": self.encoder_name,
            "is_fitted": self.is_fitted,
            "alignment": self.alignment_settings.model_dump(),
            "graph": self.graph_settings.model_dump() | asdict(sizes),
        }
        tensors = self._get_tensors() | {key: getattr(self.prompts, key) for key in PROMPT_KEYS}
        tensors = {key: value.detach().cpu().contiguous() for key, value in tensors.items()}
        return ComponentState("paper", self.version, config, tensors)

    @classmethod
    def from_state(cls, state: ComponentState) -> Self:
        """Rebuild the scorer on the CPU."""
        config, tensors = state.config, state.tensors
        prompts = Prompts(*(tensors[key] for key in PROMPT_KEYS))
        settings = AlignmentSettings(**config["alignment"]), GraphSettings(**config["graph"])
        scorer = cls(prompts, *settings, config["encoder_name"])
        scorer.is_fitted = config["is_fitted"]
        if "graph.offset" in tensors:
            scorer.graph_model = GraphModel(scorer.prompts, settings[1]).requires_grad_(False)
        for key, tensor in scorer._get_tensors().items():
            tensor.copy_(tensors[key].view_as(tensor))
        scorer.tuned_prompts = scorer._project_prompts(scorer.alignment)
        return scorer.eval()

    def _get_tensors(self) -> dict[str, Tensor]:
        graph_tensors = self.graph_model.get_tensors() if self.graph_model else {}
        return {
            "text_matrix": self.alignment.text_matrix,
            "image_matrix": self.alignment.image_matrix,
            "plain_weight": self.plain_weight,
            "median_scores": self.median_scores,
        } | {f"graph.{key}": tensor for key, tensor in graph_tensors.items()}

    def _blend_prompts(self) -> Prompts:
        positive = self.prompts.positive.lerp(self.prompts.plain[:, None], self.plain_weight.cpu())
        return replace(self.prompts, positive=normalize(positive, dim=-1))

    def _project_prompts(self, alignment: Alignment) -> Tensor:
        prompts = self._blend_prompts()
        return alignment.project_texts(torch.cat([prompts.positive, prompts.negative]))


def _assign_inner_folds(training_set: TrainingSet) -> Tensor:
    """Return each image's fold, or -1 if holding its fold out would leave its class no image."""
    labels, groups = training_set.labels, training_set.groups
    folds = assign_folds(labels.numpy(), groups.numpy(), FOLD_COUNT, training_set.seed)
    label_folds = torch.stack([labels, torch.as_tensor(folds).long()])
    return label_folds[1].masked_fill(label_folds.unique(dim=1)[0].bincount()[labels] < 2, -1)
