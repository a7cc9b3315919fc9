"""Reading, checking and batching image datasets. This package imports no model and no JAX."""

from jaxcnn.config.data_options import Options
from jaxcnn.data import limits
from jaxcnn.data.cache import cache_entries, scan_cache
from jaxcnn.data.dataset import Dataset, Split
from jaxcnn.data.decoding.preprocessing import Preprocessing
from jaxcnn.data.decoding.resizing import RESIZE_DESCRIPTIONS
from jaxcnn.data.defaults import DatasetInfo
from jaxcnn.data.images import is_streamed
from jaxcnn.data.inspection import Inspection, contact_sheet, inspect
from jaxcnn.data.loader import SourceIndex, decode_dataset, load, scan_source
from jaxcnn.data.readers.downloads import DownloadError
from jaxcnn.data.readers.unlabeled import find_images
from jaxcnn.data.streaming import fetch

__all__ = [
    "RESIZE_DESCRIPTIONS",
    "Dataset",
    "DatasetInfo",
    "DownloadError",
    "Inspection",
    "Options",
    "Preprocessing",
    "SourceIndex",
    "Split",
    "cache_entries",
    "contact_sheet",
    "decode_dataset",
    "fetch",
    "find_images",
    "inspect",
    "is_streamed",
    "limits",
    "load",
    "scan_cache",
    "scan_source",
]
