"""Grain's workers stay within the limit on file descriptors."""

import gc
import os
from pathlib import Path

import numpy as np
import psutil
import pytest

from jaxcnn import data, parallel
from jaxcnn.data import streaming
from tests.data.samples import write_images

pytestmark = pytest.mark.skipif(not Path("/dev/shm").is_dir(), reason="workers need /dev/shm")


def test_epochs_do_not_accumulate_file_descriptors(monkeypatch):
    monkeypatch.setenv("JAXCNN_DECODE_WORKERS", "1")
    write_images(Path("images"), {"a": 2, "b": 2})
    images = data.load("images", stream=True, hold_out=0, quiet=True).train.images
    descriptor_counts = []
    gc.disable()  # a long run can go many epochs without a full collection
    try:
        for _ in range(2):
            list(streaming.fetch(images, [np.arange(4)]))
            descriptor_counts.append(psutil.Process().num_fds())
    finally:
        gc.enable()
    assert descriptor_counts[1] <= descriptor_counts[0] + 2  # a worker that is not collected holds 8


@pytest.mark.parametrize(("descriptor_limit", "expected"), [(1024, 25), (65536, 48)])
def test_worker_count_fits_descriptor_limit(monkeypatch, descriptor_limit, expected):
    monkeypatch.setattr(parallel, "count_cores", lambda: 128)
    monkeypatch.setattr(os, "sysconf", lambda _: descriptor_limit)
    assert streaming._count_workers(1_000_000, 1) == expected
