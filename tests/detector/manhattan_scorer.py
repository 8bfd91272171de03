"""A third-party scorer: the Manhattan distance to the nearest class mean."""

from pnps.scorers.base import SCORERS, LogitScorer


class ManhattanScorer(LogitScorer):
    type_name = "manhattan"
    default_config = {"features": ["backbone.embedding"]}

    def fit(self, training_set):
        embeddings = training_set.features["backbone.embedding"]
        return self.with_tensors(means=training_set.compute_class_means(embeddings))

    def compute_logits(self, features):
        return -(features["backbone.embedding"][:, None] - self["means"]).abs().sum(2)


SCORERS.register_class("manhattan", ManhattanScorer)
