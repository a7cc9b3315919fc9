"""Every name, parameter and flag that the docs of version 0.2 show. Programs depend on them, so they stay."""

import functools
import inspect
import pkgutil

import pytest
import typer

import jaxcnn
from jaxcnn import cli
from tests.support import LINEAR, create_dataset, generate_stripes

# A name, followed by the parameters that the docs pass by keyword or name in prose.
NAMES = """
    jaxcnn.Augment brightness contrast saturation resized_crop rotation width_shift height_shift shear zoom
    jaxcnn.Augment horizontal_flip vertical_flip erasing nearest
    jaxcnn.Batch images labels weights
    jaxcnn.GradCam run layer
    jaxcnn.GradCam.__call__ images targets
    jaxcnn.JaxcnnError
    jaxcnn.Recipe epochs batch_size optimizer learning_rate schedule warmup_epochs clip_norm accumulate loss
    jaxcnn.Recipe average_decay label_smoothing temperature alternate_mirror mixup cutmix resolutions views
    jaxcnn.Recipe train_mode class_weights frozen keep_start drop_remainder keep_best patience monitor
    jaxcnn.Recipe precision seed seeds folds augment
    jaxcnn.Run.embed pictures layer
    jaxcnn.Run.predict pictures
    jaxcnn.Run.predict_each pictures top_k on_unreadable
    jaxcnn.TrainState.variables
    jaxcnn.audit source weights
    jaxcnn.cache_programs
    jaxcnn.clear_threshold run label
    jaxcnn.compare runs
    jaxcnn.connect coordinator num_hosts host_id
    jaxcnn.evaluate run source
    jaxcnn.export run int8
    jaxcnn.fine_tune source weights preset model size
    jaxcnn.fit model dataset recipe
    jaxcnn.jit precision
    jaxcnn.load path module precision
    jaxcnn.loading run
    jaxcnn.make_steps model optimizer multi_label loss train_loss normalize augment mixup cutmix
    jaxcnn.make_steps class_weights average_decay train_mode axis_name
    jaxcnn.pretrained source
    jaxcnn.set_threshold run label recall precision data
    jaxcnn.show_result run
    jaxcnn.summarize
    jaxcnn.train source preset pretrained model widths stem_stride data_options
    jaxcnn.write_report run dataset augment
    jaxcnn.analysis.figures.architecture
    jaxcnn.analysis.figures.calibration scores bins
    jaxcnn.analysis.figures.confusion scores rates
    jaxcnn.analysis.figures.curves run
    jaxcnn.analysis.figures.feature_maps run picture count layers
    jaxcnn.analysis.figures.filter_steps image kernels
    jaxcnn.analysis.figures.first_filters run count
    jaxcnn.analysis.figures.gallery
    jaxcnn.analysis.figures.mistakes run split scores count layer
    jaxcnn.analysis.figures.overlaid_curves
    jaxcnn.analysis.figures.per_class scores
    jaxcnn.analysis.figures.precision_recall scores
    jaxcnn.analysis.figures.roc scores
    jaxcnn.analysis.figures.samples dataset augment count
    jaxcnn.analysis.figures.save
    jaxcnn.analysis.filters.binary
    jaxcnn.analysis.filters.convolve
    jaxcnn.analysis.filters.grey
    jaxcnn.analysis.filters.output_size
    jaxcnn.analysis.filters.planes
    jaxcnn.analysis.filters.pool
    jaxcnn.analysis.filters.relu
    jaxcnn.analysis.pictures.Panel
    jaxcnn.data.Dataset.centered
    jaxcnn.data.Dataset.class_weights
    jaxcnn.data.Dataset.with_validation fraction seed
    jaxcnn.data.DownloadError
    jaxcnn.data.Options size enlarge channels resize intensity usual_intensity drop_alpha hold_out seed group
    jaxcnn.data.Options near_duplicates center labels label_column label_pattern exclude multi_label split
    jaxcnn.data.Options column_major data_dir skip_unreadable stream quiet
    jaxcnn.data.Preprocessing.normalize
    jaxcnn.data.Preprocessing.read
    jaxcnn.data.Split.sample count
    jaxcnn.data.Split.take indices
    jaxcnn.data.contact_sheet dataset
    jaxcnn.data.fetch images requests
    jaxcnn.data.find_images paths
    jaxcnn.data.inspect source
    jaxcnn.data.load source test preprocessing classes
    jaxcnn.models.ArabicNet num_classes
    jaxcnn.models.CatsDogsNet num_classes
    jaxcnn.models.Cifar10DeepNet num_classes
    jaxcnn.models.Cifar10Net num_classes
    jaxcnn.models.Conv filters kernel stride padding batch_norm pool dropout
    jaxcnn.models.ConvNeXt num_classes size enlarge_to pooling
    jaxcnn.models.ConvNet num_classes convs dense head
    jaxcnn.models.Dense width dropout
    jaxcnn.models.DenseBaseline num_classes
    jaxcnn.models.EfficientNet num_classes size enlarge_to pooling
    jaxcnn.models.FastNet num_classes widths stem_stride
    jaxcnn.models.LeNet5 num_classes
    jaxcnn.models.MnistNet num_classes
    jaxcnn.models.MobileNetV3 num_classes size width enlarge_to pooling
    jaxcnn.models.Pool size stride kind
    jaxcnn.models.ResNet num_classes depth design enlarge_to pooling
    jaxcnn.models.VGG num_classes depth design
    jaxcnn.models.WideResNet num_classes depth widening dropout
    jaxcnn.models.create name
    jaxcnn.models.features model variables
"""
DATA_FLAGS = """
    test size channels resize intensity drop-alpha keep-alpha hold-out group no-near-duplicates labels
    label-pattern exclude label-column multi-label no-multi-label column-major row-major split data-dir
    skip-unreadable stream no-stream"""
FLAGS = {
    "audit": f"out weights json {DATA_FLAGS}",
    "cache": "clear",
    "compare": "out json",
    "evaluate": f"module json csv {DATA_FLAGS}",
    "export": "module int8 data",
    "filter": "out kernel stride padding pool pool-stride threshold size",
    "inspect": f"sheet json {DATA_FLAGS}",
    "models": "",
    "predict": "module top-k json csv all-classes explain out layer precision",
    "report": "data module",
    "summary": "input classes module",
    "threshold": "recall precision clear data module",
    "train": f"""model module pretrained no-pretrained weights preset widths stem-stride out resume overwrite
        checkpoint-epochs checkpoint-minutes keep-checkpoints watch no-report epochs batch-size optimizer
        learning-rate schedule warmup-epochs clip-norm accumulate average-decay label-smoothing temperature
        class-weights alternate-mirror mixup cutmix resolutions views no-train-mode frozen no-frozen
        drop-remainder keep-best keep-start patience monitor precision seed seeds folds augment no-augment
        mirror no-mirror brightness contrast saturation resized-crop rotation width-shift height-shift shear
        zoom horizontal-flip vertical-flip erasing distributed coordinator num-hosts host-id {DATA_FLAGS}""",
}


@pytest.mark.parametrize("line", NAMES.strip().splitlines(), ids=lambda line: line.split()[0])
def test_name_imports_and_has_its_parameters(line):
    name, *parameters = line.split()
    value = pkgutil.resolve_name(name)
    assert value is functools.reduce(getattr, name.split(".")[1:], jaxcnn)
    assert not parameters or set(parameters) <= inspect.signature(value).parameters.keys()


@pytest.mark.parametrize("command_name", FLAGS)
def test_command_parses_its_flags(command_name):
    command = typer.main.get_command(cli.app).commands[command_name]
    options = {flag: option for option in command.params for flag in (*option.opts, *option.secondary_opts)}
    for flag in FLAGS[command_name].split():
        option = options[f"--{flag}"]
        values = [] if option.is_flag else ["1"] * option.nargs
        parsed, *_ = command.make_parser(typer.Context(command, resilient_parsing=True)).parse_args(
            [f"--{flag}", *values]
        )
        assert parsed[option.name] is not None


def test_results_have_their_attributes():
    splits = create_dataset(validation=12)
    run = jaxcnn.fit(LINEAR, splits, epochs=1, report=False)
    attributes = [
        (splits, "train validation test classes multi_label preprocessing layout origin"),
        (splits.train, "images labels names digests"),
        (
            run,
            "model variables classes preprocessing history metrics path predictor members operating_points",
        ),
        (run.held_out["test"], "scores"),
        (run.predict(generate_stripes(1)[0])[0], "file label labels probabilities unfamiliar"),
        (
            jaxcnn.evaluate(run, splits),
            "accuracy interval confusion precision recall f1 calibration mistakes mix_ups",
        ),
        (jaxcnn.compare([run.path]), "rows histories caveats"),
        (jaxcnn.summarize(run), "show"),
        (jaxcnn.pretrained(run), "model variables preprocessing licence"),
        (jaxcnn.make_steps(LINEAR), "init train_step eval_step"),
    ]
    assert [name for value, names in attributes for name in names.split() if not hasattr(value, name)] == []
