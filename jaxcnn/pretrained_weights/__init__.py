"""Initial weights for fine-tuning: published ones, or an earlier run's. `jaxcnn.pretrained` loads them."""

from jaxcnn.pretrained_weights.families import PUBLISHED
from jaxcnn.pretrained_weights.sources import pin_revision, pretrained
from jaxcnn.pretrained_weights.weights import Pretrained

__all__ = ["PUBLISHED", "Pretrained", "pin_revision", "pretrained"]
