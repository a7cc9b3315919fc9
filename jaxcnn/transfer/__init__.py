"""Transfer learning: features of a frozen backbone, and the linear probe that is fitted to them."""

from jaxcnn.transfer.feature_extractor import FeatureExtractor

__all__ = ["FeatureExtractor"]
