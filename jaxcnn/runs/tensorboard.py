"""An epoch's metrics as a TensorBoard event file.

Each epoch has its own file, so a bucket needs no appending and a repeated epoch overwrites its earlier file.
"""

import tempfile
import time
from pathlib import Path

from jaxcnn.runs.run_directory import TENSORBOARD, RunDirectory, translate_save_errors


def write_scalars(directory: RunDirectory, metrics: dict[str, float]) -> None:
    from tensorboardX.proto import event_pb2, summary_pb2
    from tensorboardX.record_writer import RecordWriter

    epoch = int(metrics["epoch"])
    values = []
    for name, value in metrics.items():
        split, _, metric = ("train", "", name) if name in ("loss", "accuracy") else name.partition("_")
        if metric:
            values.append({"tag": f"{metric}/{split}", "simple_value": value})
    event = event_pb2.Event(wall_time=time.time(), step=epoch, summary=summary_pb2.Summary(value=values))
    with translate_save_errors(directory), tempfile.TemporaryDirectory() as scratch:
        writer = RecordWriter(str(file := Path(scratch, "events")))
        writer.write(event.SerializeToString())
        writer.close()
        directory.write(f"{TENSORBOARD}/events.out.tfevents.{epoch:06}", file.read_bytes())
