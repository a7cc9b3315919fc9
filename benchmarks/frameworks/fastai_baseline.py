"""fastai's default fine-tuning of ConvNeXt-Tiny, given a JSON file of each split's files and labels."""

import json
import sys
from pathlib import Path

import pandas as pd
from fastai.vision.all import ImageDataLoaders, Resize, aug_transforms, set_seed, vision_learner

if __name__ == "__main__":
    set_seed(0)
    splits = json.loads(Path(sys.argv[1]).read_bytes())
    train, test = (pd.DataFrame(splits[name], columns=["file", "label"]) for name in ("train", "test"))
    loaders = ImageDataLoaders.from_df(
        train, "/", item_tfms=Resize(224), batch_tfms=aug_transforms(), bs=16, seed=0, num_workers=0
    )
    learner = vision_learner(loaders, "convnext_tiny.in12k_ft_in1k")
    with learner.no_bar():
        learner.fine_tune(4)
        probabilities, _ = learner.get_preds(dl=loaders.test_dl(test))
    print((test.label == [loaders.vocab[index] for index in probabilities.argmax(1).tolist()]).mean())
