"""Fine-tunes GPT-2 through keras-hub and through transformers. Run by `make test-models`.

The weights are those of `distilbert/distilgpt2`, from the Hugging Face hub.
"""

from unittest import mock

import keras
import keras_hub
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
import transformers

import tfweighted as tfw
from tests.helpers import ROOT, close, code_blocks
from tests.processes import python_without_package
from tfweighted.heads import recognition

NAME, END = "distilbert/distilgpt2", 50256
PAIRS = [
    ("The capital of France is", " Paris."),
    ("Water boils at", " one hundred degrees, at the level of the sea."),
    ("Two and two make", " four."),
    ("A week has", " seven days, and a year has fifty-two weeks and a day or two."),
    ("The opposite of hot is", " cold."),
    ("Cats", " like to sleep in the sun."),
]


@pytest.fixture(scope="module")
def batch():
    """Ids, their mask, the next ids, and weights that leave out the prompts and the padding."""
    encode = transformers.AutoTokenizer.from_pretrained(NAME).encode
    prompts, texts = zip(*((encode(a), encode(a + b)) for a, b in PAIRS), strict=True)
    ids = keras.utils.pad_sequences(texts, padding="post", value=END)
    places = np.arange(ids.shape[1])
    real = places < np.array([[len(x)] for x in texts])
    answers = real & (places >= np.array([[len(x)] for x in prompts]))
    return ids[:, :-1], real[:, :-1], ids[:, 1:], np.float32(answers[:, 1:])


@pytest.fixture(autouse=True)
def _finds_the_tied_embedding(monkeypatch):
    projections, find = [], recognition.projection_behind

    def noting(logits):
        projections.append(find(logits))
        return projections[-1]

    monkeypatch.setattr(recognition, "projection_behind", noting)
    yield
    assert projections
    assert all(x and x.transpose_kernel and x.kernel.shape == (END + 1, 768) for x in projections)


def fine_tune(model, line, x, y, weights, **options):
    """Takes three steps from the same start, and returns their losses and the change."""
    start = [w.numpy() for w in model.trainable_weights]
    loss = tfw.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(optimizer=line.optimizers.SGD(1e-3), loss=loss, jit_compile=False, **options)
    history = model.fit(x, y, sample_weight=weights, epochs=3, shuffle=False, verbose=0).history
    end = [w.numpy() for w in model.trainable_weights]
    return start, history["loss"], end


def assert_parts_give_the_whole(model, *args):
    """The whole batch takes the ordinary path, and the parts take the fused one."""
    with mock.patch.object(recognition, "projection_behind", lambda logits: None):
        start, losses, whole = fine_tune(model, *args)
    assert losses[-1] < losses[0]
    for variable, value in zip(model.trainable_weights, start, strict=True):
        variable.assign(value)
    _, in_parts, cut = fine_tune(model, *args, micro_batches=4)
    close(in_parts, losses)
    assert max(np.abs(a - b).max() for a, b in zip(whole, start, strict=True)) > 1e-3
    assert max(np.abs(a - b).max() for a, b in zip(whole, cut, strict=True)) < 1e-5


def test_keras_hub(batch, tmp_path):
    ids, real, labels, weights = batch
    model = keras_hub.models.GPT2CausalLM.from_preset(f"hf://{NAME}", preprocessor=None)
    for layer in model._flatten_layers():
        for name in "rate", "_dropout":
            if isinstance(getattr(layer, name, None), float):
                setattr(layer, name, 0.0)
    assert tfw.exact(model) is model
    x = {"token_ids": ids, "padding_mask": real}
    assert_parts_give_the_whole(model, keras, x, labels, weights)

    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert isinstance(loaded, keras_hub.models.GPT2CausalLM)
    assert loaded.get_compile_config()["micro_batches"] == 4
    prompt = {"token_ids": ids[:1, :8], "padding_mask": np.arange(8)[None] < 4}
    generated = []
    for each in model, loaded:
        each.compile(sampler="greedy", jit_compile=False)
        generated.append(each.generate(prompt, stop_token_ids=None)["token_ids"])
    close(*generated, 0)
    assert generated[0][0, 4] == np.argmax(model(prompt)[0, 3])


def test_keras_hub_files_load_without_package(batch, tmp_path):
    ids, real, labels, weights = batch
    model = tfw.exact(keras_hub.models.GPT2CausalLM.from_preset(f"hf://{NAME}", preprocessor=None))
    x = {"token_ids": ids, "padding_mask": real}
    model.compile(keras.optimizers.SGD(1e-3), jit_compile=False, micro_batches=2)
    model.train_on_batch(x, labels, weights)
    np.savez(tmp_path / "batch.npz", logits=model(x), **x)
    model.save_to_preset(tmp_path / "preset")
    assert model.get_compile_config()["micro_batches"] == 2
    tfw.unwrap_model(model).save(tmp_path / "model.keras")
    program = f"""
import keras, keras_hub, numpy as np
x = dict(np.load("{tmp_path}/batch.npz"))
expected = x.pop("logits")
preset = keras_hub.models.CausalLM.from_preset("{tmp_path}/preset")
for model in preset, keras.saving.load_model("{tmp_path}/model.keras"):
    print(type(model).__name__, np.allclose(model(x), expected, atol=1e-3))
"""
    assert python_without_package(program).splitlines() == ["GPT2CausalLM True"] * 2


def test_transformers(batch, tmp_path):
    ids, real, labels, weights = batch
    cls, no_dropout = transformers.TFGPT2LMHeadModel, ("attn_pdrop", "embd_pdrop", "resid_pdrop")
    model = cls.from_pretrained(NAME, **dict.fromkeys(no_dropout, 0.0))
    x = {"input_ids": ids, "attention_mask": np.int32(real)}
    model.compile("sgd")
    with pytest.raises(TypeError, match="replace_steps=True"):
        tfw.exact(model).train_on_batch(x | {"labels": ids})
    tfw.exact(model, replace_steps=True)
    assert_parts_give_the_whole(model, tf_keras, x, labels, weights)

    model.save_pretrained(tmp_path)
    prompt = tf.constant(ids[:1, :4])
    generated = [
        each.generate(prompt, max_new_tokens=4, pad_token_id=END)
        for each in (model, cls.from_pretrained(tmp_path))
    ]
    close(*generated, 0)
    assert generated[0][0, 4] == np.argmax(model(prompt).logits[0, 3])


def test_the_manuals_recipe(capsys):
    exec("\n".join(code_blocks(ROOT / "docs" / "fine_tuning.md")), {})
    assert capsys.readouterr().out.splitlines()[-1] == "True"
