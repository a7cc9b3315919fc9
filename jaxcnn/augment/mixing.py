"""Mixup (Zhang et al., 2017) and CutMix (Yun et al., 2019), which mix images and labels together."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxcnn.augment.boxes import Boxes


class MixedBatch(NamedTuple):
    """A mixed batch. `share` (N,) is the partner's mixing weight, in each image and in its loss.

    For cross-entropy this equals mixing the labels, and it also supports a loss that takes integer labels.
    """

    images: jax.Array
    partner_labels: jax.Array
    partner_weight: jax.Array


def mix_examples(
    key: jax.Array, images: jax.Array, labels: Any, weights: Any, mixup: float, cutmix: float
) -> MixedBatch:
    """Mix each example with its predecessor. If both alphas are nonzero, each method has probability 0.5.

    Args:
        key: The RNG key.
        images: Floats of shape (N, H, W, C).
        labels: An array of shape (N, ...).
        weights: Example weights (N,). An example of weight 0 is mixed into no other.
        mixup: Mixup's alpha, or 0 to disable it.
        cutmix: CutMix's alpha, or 0 to disable it.
    """
    count, height, width, _ = images.shape
    partners, partner_labels, partner_weights = (jnp.roll(x, 1, axis=0) for x in (images, labels, weights))
    choice_key, weight_key, box_key = jax.random.split(key, 3)
    is_cutmix = jax.random.uniform(choice_key, (count,)) < (0.5 if mixup and cutmix else float(cutmix > 0))
    alpha = jnp.where(is_cutmix, cutmix, mixup)
    weight = jax.random.beta(weight_key, alpha, alpha) * (partner_weights > 0)

    blend = weight[:, None, None, None]
    if cutmix:
        row, column = jax.random.uniform(box_key, (2, count))
        masks = Boxes(row, column, jnp.sqrt(weight), jnp.sqrt(weight)).build_masks(height, width)
        blend = jnp.where(is_cutmix[:, None, None, None], masks, blend)
        weight = blend.mean(axis=(1, 2, 3))  # a box may be clipped by the image's edge
    return MixedBatch(images + blend.astype(images.dtype) * (partners - images), partner_labels, weight)
