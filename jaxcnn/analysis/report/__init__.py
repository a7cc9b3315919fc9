"""`report.html`: a run's metrics, learning curves, errors and configuration on one page."""

from jaxcnn.analysis.report.page import write_report

__all__ = ["write_report"]
