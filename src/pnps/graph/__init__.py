"""Phase 3: the multi-modal graph, the ViG and its energy loss."""

from pnps.graph.cross_fitting import fit_graph_model
from pnps.graph.energy import compute_energy
from pnps.graph.model import GraphModel
from pnps.graph.settings import GraphSettings

__all__ = ["GraphModel", "GraphSettings", "compute_energy", "fit_graph_model"]
