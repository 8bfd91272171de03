"""Encode descriptions to the text embeddings of Eq. 2."""

from collections.abc import Callable, Sequence

from torch import Tensor

from pnps.prompts import templates
from pnps.prompts.bank import Prompts
from pnps.prompts.descriptions import Descriptions
from pnps.prompts.grouping import compute_class_embeddings, find_sibling_pairs
from pnps.prompts.settings import PromptSettings

type EncodeTexts = Callable[[Sequence[str]], Tensor]
"""Maps n strings to (n, d) unit vectors."""


def encode_prompts(
    descriptions: Descriptions,
    encode: EncodeTexts,
    settings: PromptSettings,
    *,
    class_means: Tensor | None = None,  # (C, d), which help to select the nearest siblings
) -> Prompts:
    """Encode the prompts of complete `descriptions` (Eq. 2)."""
    classes = descriptions.classes
    class_count, feature_count = len(classes), len(classes[0].features)
    if not all(c.words and c.group and len(c.features) == feature_count > 0 for c in classes):
        raise ValueError("descriptions is incomplete: use describe_classes(require_features=True).")
    positives = [text for texts in templates.build_positive_prompts(descriptions) for text in texts]
    embeddings = encode(templates.build_plain_prompts(descriptions) + positives)
    # Copies, because safetensors cannot save two views of one tensor.
    plain, positive = embeddings[:class_count].clone(), embeddings[class_count:].clone()
    means = None if class_means is None else class_means.float().cpu()
    class_embeddings = compute_class_embeddings(plain.float().cpu(), means)
    pairs = find_sibling_pairs([c.group for c in classes], class_embeddings, settings.siblings)
    indices = [(a, b, n) for a, b in pairs.tolist() for n in range(feature_count)]
    negatives = [templates.build_negative_prompt(descriptions, *index) for index in indices]
    negative = encode(negatives) if negatives else plain.new_empty(0)
    shape = -1, feature_count, plain.shape[1]
    return Prompts(plain, positive.reshape(shape), pairs, negative.reshape(shape))
