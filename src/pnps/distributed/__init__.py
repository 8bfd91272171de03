"""Scoring and embedding on Ray Data. Ray is imported only when a cluster is used."""

from pnps.distributed.cluster import Cluster, connect
from pnps.distributed.embedding import embedder
from pnps.distributed.parquet import check_parts, takes_parts, write_parts
from pnps.distributed.scoring import stream

__all__ = ["Cluster", "check_parts", "connect", "embedder", "stream", "takes_parts", "write_parts"]
