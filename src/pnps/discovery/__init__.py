"""Cluster the flagged images into candidate classes, and suggest their names."""

from pnps.discovery.discovery import Cluster, Discovery, discover_classes

__all__ = ["Cluster", "Discovery", "discover_classes"]
