"""One sentence that says why an image got its result."""

from collections.abc import Mapping

from pnps.results.result import Result

TERM_DESCRIPTIONS = {
    "kernel": "its content is unlike the training images",
    "cosine_kernel": "its content is unlike the training images",
    "identity": "its content is far from the class's average",
    "layer_kernel": "its texture and parts are unlike the training images",
    "layer_distance": "its texture and parts are far from the class's average",
    "vocabulary": "other words describe it better than the class's name",
    "rivals": "other words describe it better than the class's description",
    "profile": "it matches other words than the class's images do",
    "defects": "a region of it is unlike every training image",
    "logits": "the classifier's output for it is low",
    "adaptation": "it resembles the OOD images among the unlabelled ones",
    "prompts": "it matches no class's prompts well",
    "graph": "its patches match the class's prompts poorly",
}
"""What it means when a term of the score is high, by the term's name after any encoder prefix."""


def describe_result(result: Result, terms: Mapping[str, float]) -> str:
    """Return the reason for `result`, given the named `terms` of its score."""
    rarity = ""
    if result.p_value is not None:
        rarity = f"; about {float(f'{100 * result.p_value:.2g}'):g}% of known images score as high"
    if not result.unknown:
        return f"Known as {result.label}, because its score is within that class's range{rarity}."
    names = (name.rpartition(".")[2] for name in sorted(terms, key=lambda name: -terms[name]))
    cause = next(
        filter(None, map(TERM_DESCRIPTIONS.get, names)), "its score is above the threshold"
    )
    return f"Unknown: the nearest class is {result.label}, but {cause}{rarity}."
