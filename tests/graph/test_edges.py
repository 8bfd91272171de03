"""The graph against a plain loop written from Eq. 12 to 14."""

import pytest
import torch
from torch.nn.functional import normalize

from pnps.graph.edges import build_neighbour_table, find_intra_modal_neighbours
from pnps.graph.nodes import build_prompt_table
from pnps.graph.settings import GraphSettings, GraphSizes
from tests.alignment.synthetic_task import UNEVEN_SUPERCLASSES, SyntheticTask


def find_nearest(nodes, i, candidates, k):
    others = [j for j in candidates if j != i]
    return set(sorted(others, key=lambda j: float(torch.dist(nodes[i], nodes[j])))[:k])


@pytest.mark.parametrize(("m", "counts"), [(12, [9, 3, 1]), (2, [9, 6]), (1, [2])])
def test_edges_join_the_nearest_by_euclidean_distance(m, counts):
    sizes = GraphSizes(layers=1, k_text=2, k_patch=4, k_cross=3, margin=-10)
    generator = torch.Generator().manual_seed(0)
    nodes = normalize(torch.randn(len(counts), m + max(counts), 8, generator=generator), dim=-1)
    prompt_mask = torch.arange(max(counts)) < torch.tensor(counts)[:, None]
    edges = find_intra_modal_neighbours(nodes[:, :m], sizes.k_patch)
    table = build_neighbour_table(edges, nodes[:, :m], nodes[:, m:], prompt_mask, sizes)
    for graph, rows, count in zip(nodes, table.tolist(), counts, strict=True):
        patches, prompts = range(m), range(m, m + count)
        for i in patches:
            assert set(rows[i]) == find_nearest(graph, i, patches, 4) | find_nearest(
                graph, i, prompts, 3
            )
        for i in prompts:
            assert set(rows[i]) == find_nearest(graph, i, prompts, 2) | find_nearest(
                graph, i, patches, 3
            )


def test_a_class_has_its_own_positive_and_negative_prompts_as_nodes():
    prompts = SyntheticTask().prompts
    embeddings = torch.cat([prompts.positive, prompts.negative]).flatten(0, 1)
    table = build_prompt_table(6, 3, prompts.pairs)
    for group in UNEVEN_SUPERCLASSES:
        for c in group:
            expected = torch.cat([prompts.positive[c], *prompts.negative[prompts.pairs[:, 0] == c]])
            assert len(expected) == len(group) * 3
            assert torch.equal(embeddings[table[c][table[c] >= 0]], expected)


def test_sizes_follow_the_paper_unless_set():
    assert GraphSettings().resolve_sizes(100) == GraphSizes(4, 2, 10, 8, -10)
    assert GraphSettings().resolve_sizes(1000) == GraphSizes(5, 2, 20, 18, -12)
    saved = GraphSettings(layers=0, k_patch=10).model_dump_json()
    assert GraphSettings.model_validate_json(saved).resolve_sizes(1000) == GraphSizes(
        0, 2, 10, 18, -12
    )
