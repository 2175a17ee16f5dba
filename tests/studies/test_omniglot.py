"""The Omniglot study's network, episodes and data."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image

import metabayes_jax as mb
from experiments.omniglot import data, network
from experiments.omniglot.__main__ import main


@pytest.mark.parametrize(("side", "size", "stride"), [(28, 4, 2), (7, 3, 2), (4, 3, 1)])
def test_patches_times_a_matrix_is_a_convolution(side, size, stride):
    random = np.random.default_rng(0)
    x, w = random.normal(size=(2, side, side, 3)), random.normal(size=(size, size, 3, 4))
    layout = ("NHWC", "HWIO", "NHWC")
    expected = jax.lax.conv_general_dilated(x, w, (stride,) * 2, "SAME", dimension_numbers=layout)
    found = jax.jit(network.patches, static_argnums=(1, 2))(x, size, stride)
    np.testing.assert_allclose(np.asarray(found) @ w.reshape(-1, 4), expected, atol=1e-4)


def test_episodes_keep_classes_apart_and_repeat_no_drawing():
    codes = np.arange(12 * 20, dtype=np.uint8).reshape(12, 20, 1, 1)
    images = np.broadcast_to(codes, (12, 20, 28, 28))
    scored = data.episodes(images, 20, 5, 6, seed=0)
    draw = jax.jit(jax.vmap(partial(data.sample, jnp.asarray(images), 5, 6)))
    for tasks in (scored, draw(jax.random.split(jax.random.key(0), 20))):
        found = np.rint(255 * np.asarray(tasks["image"])[..., 14, 14]).reshape(20, 6, 5)
        assert (np.asarray(tasks["label"]).reshape(20, 6, 5) == np.arange(5)).all()
        assert (np.ptp(found // 20, axis=1) == 0).all()
        assert (np.diff(np.sort(found, axis=1), axis=1) > 0).all()


def test_the_official_folders_are_split_by_alphabet(tmp_path):
    places = ["background/Latin/character01", "background/Hebrew/character01"]
    places += [f"evaluation/Gurmukhi/character{n}" for n in (41, 42)]
    for shade, place in enumerate(places):
        (folder := tmp_path / f"images_{place}").mkdir(parents=True)
        for drawing in range(2):
            Image.new("L", (105, 105), 255 - shade).save(folder / f"{drawing}.png")
    found = {name: images[:, 0, 0, 0].tolist() for name, images in data.read(tmp_path).items()}
    assert found == {"train": [0, 2], "val": [1], "test": [3]}
    with pytest.raises(mb.DataError, match="images_background"):
        data.read(folder)
    with pytest.raises(mb.DataError, match="npz"):
        data.read(folder / "0.png")


@pytest.mark.slow
def test_the_quick_study_learns_generated_characters(tmp_path):
    images = np.concatenate(list(data.scribbles(16).values()))
    np.savez(tmp_path / "small.npz", images=images, vinyals_split=np.repeat(data.SPLITS, 16))
    table = main(["--quick", "--data", str(tmp_path / "small.npz"), "--out", str(tmp_path)])
    assert table["accuracy"].item() > 80
    assert (tmp_path / "quick" / "scores.csv").exists()
