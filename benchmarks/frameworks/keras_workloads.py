"""Keras on TensorFlow, as its tutorials use it."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from benchmarks.frameworks import PREDICTION_COUNT, Case, Workload
from jaxcnn import models


def build_keras_model(model: models.ConvNet, optimizer: str) -> keras.Model:
    """Return the Keras equivalent of `model`. It pools after ReLU, as the tutorials do."""
    keras_model = keras.Sequential([keras.Input(model.input_shape)])
    for conv in model.convs:
        keras_model.add(
            layers.Conv2D(conv.filters, conv.kernel, conv.stride, conv.padding, activation="relu")
        )
        if conv.pool:
            keras_model.add(layers.MaxPooling2D(conv.pool.size, conv.pool.stride))
        if conv.dropout:
            keras_model.add(layers.Dropout(conv.dropout))
    keras_model.add(layers.Flatten())
    for dense in model.dense:
        keras_model.add(layers.Dense(dense.width, activation="relu"))
        if dense.dropout:
            keras_model.add(layers.Dropout(dense.dropout))
    is_binary = model.head == "sigmoid"
    keras_model.add(layers.Dense(1 if is_binary else model.num_classes))
    loss = keras.losses.BinaryCrossentropy if is_binary else keras.losses.SparseCategoricalCrossentropy
    accuracy = keras.metrics.BinaryAccuracy(threshold=0) if is_binary else "accuracy"
    keras_model.compile(optimizer, loss(from_logits=True), metrics=[accuracy])
    return keras_model


def prepare_epoch(case: Case) -> Workload:
    """`fit`. The images are in memory even where the tutorial reads files, which favors Keras."""
    keras_model = build_keras_model(case.model, case.optimizer)
    images, labels = case.generate_examples(2 * case.steps * case.batch_size)  # amortizes `fit`'s setup
    arguments = {"x": images / np.float32(255), "y": labels, "batch_size": case.batch_size}
    if case.augment:
        ranges = {name if "flip" in name else f"{name}_range": value for name, value in case.augment}
        arguments = {"x": tf.keras.preprocessing.image.ImageDataGenerator(**ranges).flow(**arguments)}

    def run_workload() -> int:
        keras_model.fit(**arguments, verbose=0)
        return len(labels)

    return run_workload


def prepare_predict(case: Case) -> Workload:
    keras_model = build_keras_model(case.model, case.optimizer)
    images = case.generate_examples(PREDICTION_COUNT)[0] / np.float32(255)
    return lambda: len(keras_model.predict(images, verbose=0))
