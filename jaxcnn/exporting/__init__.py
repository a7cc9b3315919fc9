"""Exports a run's predictor as an ONNX file or a serialized JAX program. Neither needs jaxcnn to run."""

from jaxcnn.exporting.files import export

__all__ = ["export"]
