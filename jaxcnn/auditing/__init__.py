"""Detection of label errors, near-duplicates and outliers in a data set."""

from jaxcnn.auditing.detection import audit
from jaxcnn.auditing.findings import Audit

__all__ = ["Audit", "audit"]
