"""What a release wrote opens whole in every later one."""

import numpy as np
import pytest
import tensorflow as tf

import tfweighted as tfw
from tests.helpers import ROOT, close
from tests.stored import write_exact
from tests.stored.write import TEMPLATE, X, Y

VERSIONS = sorted(ROOT.glob("tests/stored/v*"))
each_version = pytest.mark.parametrize("folder", VERSIONS, ids=lambda path: path.name)
EXACT_VERSIONS = sorted(ROOT.glob("tests/stored/exact_v*"))
each_exact_version = pytest.mark.parametrize("directory", EXACT_VERSIONS, ids=lambda x: x.name)


def load_expected(directory, name):
    arrays = np.load(directory / "expected.npz")
    return {key.partition(":")[2]: arrays[key] for key in arrays if key.startswith(f"{name}:")}


def test_the_files_are_there():
    assert VERSIONS
    assert EXACT_VERSIONS


@each_version
def test_checkpoint(folder):
    normalize = tfw.StreamingNormalize(TEMPLATE)
    tf.train.Checkpoint(normalize=normalize).read(str(folder / "normalize")).assert_consumed()
    assert normalize.frozen
    close(normalize.count, {"reward": 2, "position": [3, 3]})
    close(normalize.mean, {"reward": 2, "position": [4, 1]})
    close(normalize.variance, {"reward": 2, "position": [28, 0]})
    close(normalize.skipped, {"reward": 1, "position": [0, 0]})


@each_version
def test_keras_file_goes_on_training(folder, line):
    model = line.models.load_model(folder / f"{line.__name__}.keras")
    close(model.get_layer("normalize").normalizer.mean, [3, 20])
    assert model.get_compile_config()["micro_batches"] == 2
    expected = np.load(folder / f"{line.__name__}.npz")
    close(model.train_on_batch(X, Y), expected["logs"])
    close(model(X), expected["logits"])


@each_exact_version
@pytest.mark.parametrize("name", write_exact.MODEL_BATCHES)
def test_exact_model_resumes_training(directory, line, name):
    file_stem = f"{line.__name__}_{name}"
    model = line.models.load_model(directory / f"{file_stem}.keras")
    original, options = write_exact.build_model(name, line)
    assert type(model) is type(original)
    config = model.get_compile_config()
    assert config["micro_batches"] == options.get("micro_batches", 1)
    assert ("padding_mask" in config) == ("padding_mask" in options)
    close(write_exact.train_model(model, name), load_expected(directory, file_stem))


@each_exact_version
def test_pop_art_restores_statistics(directory, line):
    model = line.models.load_model(directory / f"{line.__name__}_pop_art.keras")
    normalizer, targets = model.layers[-1].normalizer, 10 * write_exact.TARGETS + 5
    close((normalizer.mean, normalizer.stddev), (targets.mean(0), targets.std(0, ddof=1)))
    assert model.layers[-1].decay == 0.9


@each_exact_version
def test_metrics_resume_from_checkpoint(directory, line):
    metrics, file_stem = write_exact.build_metrics(line), f"{line.__name__}_metrics"
    write_exact.build_checkpoint(metrics).read(str(directory / file_stem)).assert_consumed()
    close(write_exact.update_metrics(metrics, 1), load_expected(directory, file_stem))


@each_exact_version
def test_return_scaler_resumes_from_checkpoint(directory):
    scaler = tfw.ReturnScaler(num_envs=2, gamma=0.9)
    tf.train.Checkpoint(scaler=scaler).read(str(directory / "return_scaler")).assert_consumed()
    close(write_exact.update_scaler(scaler, 1), load_expected(directory, "return_scaler"))
