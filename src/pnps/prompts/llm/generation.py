"""Generate missing super-classes, features and look-alikes with an LLM.

The instructions are constants. User-supplied text is sent separately, as JSON data.
"""

from collections.abc import Sequence
from contextlib import closing
from functools import partial
from itertools import batched, chain
from typing import Any

from torch import Tensor

from pnps.prompts.descriptions import ClassDescription, Descriptions
from pnps.prompts.grouping import cluster_rows, group_indices, make_unique_name
from pnps.prompts.llm import replies
from pnps.prompts.llm.client import LlmClient
from pnps.prompts.llm.providers import check_llm
from pnps.prompts.settings import PromptSettings

_GROUPS_INSTRUCTIONS = """\
Sort "classes" into super-classes of kinds that look alike, such as tiger, wolf, bear, leopard and \
lion under "large carnivores". Aim for at most "group_size" classes in each; a class may be alone. \
Reuse the name of one of "existing_groups" where a class belongs in it. Every id of "classes" must \
appear exactly once. The reply's form: {"groups": [{"name": "<super-class>", "ids": [1, 2]}]}"""
_FEATURES_INSTRUCTIONS = f"""\
"classes" and "siblings" make one super-class. For each of "classes", answer this question, where \
OTHERS are all the rest: What are useful features for distinguishing a CLASS from OTHERS in a photo?
Give exactly "count" new features for it. Each is a visible thing in English, a noun phrase of at \
most {replies.MAX_PHRASE_WORDS} words that reads well both after "which has" and after "which has \
no", as "striped fur" does. No feature may be used twice, or repeat one that is listed already. \
The reply's form: {{"classes": [{{"id": 1, "features": ["<feature>"]}}]}}"""
_LOOKALIKES_INSTRUCTIONS = """\
Name "count" kinds of thing that could be mistaken in a photo for one of "classes", but that are \
none of them: no synonym, no subtype and no broader term. Give short English names. The reply's \
form: {"lookalikes": ["<name>"]}"""


def generate_descriptions(
    draft: Descriptions,
    indices: list[int],
    embeddings: Tensor,  # (C, d), for batching similar classes
    settings: PromptSettings,
    llm: str,
    context: str | None,
) -> Descriptions:
    """Return `draft` with the empty fields of the classes at `indices` filled by `llm`."""
    with closing(LlmClient(check_llm(llm), settings, context)) as client:
        ungrouped = [c for c in indices if not draft.classes[c].group]
        batches = _create_batches(ungrouped, embeddings, client.batch_size)
        query_groups = partial(_query_groups, client, draft, embeddings, settings.group_size)
        names = client.map_batches(query_groups, batches, "Generating super-classes")
        result = draft.update_classes("group", _merge_groups(draft, batches, names))

        groups = group_indices(result.classes[c].group.casefold() for c in indices)
        batches = [[indices[row] for row in rows] for rows in groups]
        query_features = partial(_query_features, client, result, settings.features)
        features = client.map_batches(query_features, batches, "Generating features")
        items = zip(chain(*batches), chain(*features), strict=True)
        result = result.update_classes("features", dict(items))

        if not draft.lookalikes:
            batches = _create_batches(indices, embeddings, client.batch_size)
            query_lookalikes = partial(_query_lookalikes, client, draft)
            names = client.map_batches(query_lookalikes, batches, "Generating look-alikes")
            result = result.replace(lookalikes=list(dict.fromkeys(chain(*names))))
    return draft if result == draft else result.add_source(f"model-written ({llm})")


def _create_batches(indices: list[int], embeddings: Tensor, size: int) -> list[list[int]]:
    """Split `indices` into batches of at most `size`, keeping similar classes together."""
    batches: list[list[int]] = []
    for cluster in cluster_rows(embeddings, indices, size):
        if not batches or len(batches[-1]) + len(cluster) > size:
            batches.append([])
        batches[-1] += cluster
    return batches


def _query_groups(
    client: LlmClient, draft: Descriptions, embeddings: Tensor, size: int, batch: list[int]
) -> list[str]:
    """Return a super-class for each index in `batch`, offering the nearest existing ones."""
    order = (embeddings @ embeddings[batch].T).amax(dim=1).argsort(descending=True, stable=True)
    grouped = [draft.classes[c] for c in order.tolist() if draft.classes[c].group]
    nearest = group_indices(entry.group.casefold() for entry in grouped)[: client.batch_size]
    existing = {grouped[r[0]].group: sorted(grouped[i].words for i in r[:3]) for r in nearest}
    classes = [draft.classes[c] for c in batch]
    data = {"classes": _format_classes(classes), "existing_groups": existing, "group_size": size}
    validate = partial(replies.validate_groups, classes=dict(enumerate(classes, start=1)))
    shape = {"groups": [{"name": str, "ids": [int]}]}
    return client.query_model(_GROUPS_INSTRUCTIONS, data, shape, validate)


def _merge_groups(
    draft: Descriptions, batches: list[list[int]], names_by_batch: list[list[str]]
) -> dict[int, str]:
    """Map class indices to super-classes. Equal new names from two batches are kept distinct."""
    existing = {entry.group.casefold(): entry.group for entry in draft.classes}
    used_names, groups = set(existing), dict[int, str]()
    for batch, names in zip(batches, names_by_batch, strict=True):
        for rows in group_indices(name.casefold() for name in names):
            name = names[rows[0]]
            name = existing.get(name.casefold()) or make_unique_name(name, used_names)
            used_names.add(name.casefold())
            groups |= {batch[row]: name for row in rows}
    return groups


def _query_features(
    client: LlmClient, draft: Descriptions, count: int, group: list[int]
) -> list[tuple[str, ...]]:
    """Ask the paper's Q′ for one super-class, in sequential requests that see earlier replies."""
    entries = {c: draft.classes[c] for c in group}
    incomplete = [c for c, entry in entries.items() if len(entry.features) < count]
    shape = {"classes": [{"id": int, "features": [str]}]}
    max_siblings = 3 * client.batch_size // count  # A reply is still validated against all.
    for batch in batched(incomplete, max(max_siblings // 5, 1), strict=False):
        classes = [entries[c] for c in batch]
        rows = _format_classes(classes)
        for row, entry in zip(rows, classes, strict=True):
            row |= {"features": entry.features, "count": count - len(entry.features)}
        others = [entry for c, entry in entries.items() if c not in batch][:max_siblings]
        used = [feature for entry in entries.values() for feature in entry.features]
        by_id = dict(enumerate(classes, start=1))
        validate = partial(replies.validate_features, classes=by_id, count=count, used=used)
        siblings = [{"name": entry.words, "features": entry.features} for entry in others]
        data = {"classes": rows, "siblings": siblings}
        features = client.query_model(_FEATURES_INSTRUCTIONS, data, shape, validate)
        entries |= {c: entries[c].replace(features=f) for c, f in zip(batch, features, strict=True)}
    return [entry.features for entry in entries.values()]


def _query_lookalikes(client: LlmClient, draft: Descriptions, batch: list[int]) -> list[str]:
    count = min(50, 10 + 2 * len(batch))
    data = {"classes": _format_classes([draft.classes[c] for c in batch]), "count": count}
    validate = partial(replies.validate_lookalikes, known_words=draft.get_known_words())
    names = client.query_model(_LOOKALIKES_INSTRUCTIONS, data, {"lookalikes": [str]}, validate)
    return names[:count]


def _format_classes(classes: Sequence[ClassDescription]) -> list[dict[str, Any]]:
    words = [entry.words for entry in classes]
    return [
        {"id": i, "name": e.words} | ({"label": e.name} if words.count(e.words) > 1 else {})
        for i, e in enumerate(classes, start=1)
    ]
