"""Converts the paper scorer of a format 1 detector, which has no patches to refit it from."""

from collections.abc import Mapping
from functools import reduce

import torch
from torch import Tensor
from torch.nn.functional import normalize

from pnps.alignment import AlignmentSettings
from pnps.features import ComponentState
from pnps.graph import GraphSettings
from pnps.scorers.paper import PaperScorer

KEY_REPLACEMENTS = (
    ("alignment.", ""),
    ("graph_model.", "graph."),
    ("stem.patch_centre", "patch_mean"),
    ("stem.prompt_centre", "prompt_mean"),
    ("stem.", ""),
    ("prototypes.centre", "prototype_centre"),
    ("prototypes.whitening", "whitening_matrix"),
    ("prototypes.", "class_"),
    ("head.", ""),
    ("mix", "base_weights"),
    ("places", "position_embeddings"),
    ("per_class", "class_readout"),
    ("shared", "shared_readout"),
    ("norm", "readout_norm"),
    ("vig.", ""),
    ("before.0", "graph_norm"),
    ("before.1", "graph_input"),
    ("after.0", "graph_hidden"),
    ("after.2", "graph_output"),
    ("feed_forward.0", "ffn_norm"),
    ("feed_forward.1", "ffn_hidden"),
    ("feed_forward.3", "ffn_output"),
)


def convert_format_1(
    tensors: Mapping[str, Tensor],
    alignment_settings: AlignmentSettings,
    graph_settings: GraphSettings,
) -> ComponentState:
    """Return a state with the same outputs, from all `tensors` of the detector's file."""
    converted = {
        reduce(lambda key, pair: key.replace(*pair), KEY_REPLACEMENTS, key[7:]): tensor
        for key, tensor in tensors.items()
        if key.startswith("scorer.")
    }
    # Format 1 holds the prompts after W^T only, and no plain prompts.
    inverse = converted["text_matrix"].double().inverse()
    prompts = normalize(converted.pop("prompts").double() @ inverse.T, dim=-1).float()
    class_count = len(prompts) - len(converted["pairs"])
    converted |= {
        "plain": normalize(prompts[:class_count].mean(1), dim=-1),
        "positive": prompts[:class_count],
        "negative": prompts[class_count:],
        "plain_weight": torch.zeros(()),
        "graph.prompt_scale": torch.ones(()),
        "median_scores": torch.zeros(2),
        "graph.empty_class_mask": torch.zeros(class_count, dtype=torch.bool),
        "graph.penalty_bias": torch.tensor(-2.0),
        "graph.readout_gain": torch.tensor(4.0),
    }
    config = {
        "encoder_name": "backbone",
        "is_fitted": True,
        "alignment": alignment_settings.model_dump(),
        "graph": graph_settings.model_dump() | {"max_grid_size": None},
    }
    scorer = PaperScorer.from_state(ComponentState("paper", 1, config, converted))
    if len(embeddings := tensors["training.vectors"]):
        logits = scorer.compute_aligned_logits(embeddings.float())
        scorer.median_scores[:] = scorer.compute_scores(logits).median()
    if scorer.graph_model is not None:
        scorer.median_scores[1] = tensors["calibration"].median()
    return scorer.get_state()
