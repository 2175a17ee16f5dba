"""Omniglot (Lake, Salakhutdinov and Tenenbaum 2015), and the episodes cut from it.

Images are uint8 arrays led by (character, drawing), with ink at 255.
"""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from PIL import Image, ImageOps

from metabayes_jax import DataError

SIDE = 28
SPLITS = ("train", "val", "test")
# The split of Vinyals et al. (2016). It cuts Gurmukhi after its 41st character.
_VALIDATION = {"Armenian", "Bengali", "Early_Aramaic", "Hebrew", "Mkhedruli_(Georgian)"}
_TEST = {
    *("Kannada", "Keble", "Malayalam", "Manipuri", "Mongolian", "Old_Church_Slavonic_(Cyrillic)"),
    *("Oriya", "Sylheti", "Syriac_(Serto)", "Tengwar", "Tibetan", "ULOG"),
}
_TURN, _STRETCH, _SHIFT = 0.16, 0.1, 1.6  # the most, in radians, shares and pixels


def read(path: Path) -> dict[str, np.ndarray]:
    """The images of each split, from an npz file or the folder that holds the official two."""
    if not path.exists():
        raise DataError(f"{path} does not exist.")
    images, split = _read_folders(path) if path.is_dir() else _read_arrays(path)
    if images.dtype != np.uint8 or images.shape[2:] != (SIDE, SIDE) or len(split) != len(images):
        raise DataError(
            f"The images must be uint8 of shape (character, drawing, {SIDE}, {SIDE}), with one "
            f"split for each character; they are {images.dtype} of shape {images.shape}."
        )
    if missing := [name for name in SPLITS if name not in split]:
        raise DataError(f"{path} has no characters in the {missing[0]!r} split.")
    return {name: images[split == name] for name in SPLITS}


def _read_arrays(path: Path) -> tuple[np.ndarray, np.ndarray]:
    try:
        with np.load(path) as arrays:
            return arrays["images"], arrays["vinyals_split"]
    except (KeyError, ValueError, TypeError, EOFError) as error:
        raise DataError(f"{path} must be an npz file with 'images' and 'vinyals_split'.") from error


def _read_folders(path: Path) -> tuple[np.ndarray, np.ndarray]:
    halves = ("images_background", "images_evaluation")
    folders = [folder for half in halves for folder in sorted(path.glob(f"{half}/*/character*"))]
    drawings = [sorted(folder.glob("*.png")) for folder in folders]
    if len({len(files) for files in drawings}) != 1:
        raise DataError(
            f"{path} must hold {' and '.join(halves)}, each with ALPHABET/characterNN folders of "
            "equally many PNG files."
        )
    images = np.array([[_read_image(file) for file in files] for files in drawings])
    return images, np.array([_split(folder.parent.name, folder.name) for folder in folders])


def _read_image(path: Path) -> np.ndarray:
    with Image.open(path) as image:
        small = image.convert("L").resize((SIDE, SIDE), Image.Resampling.LANCZOS)
    return np.asarray(ImageOps.invert(small))


def _split(alphabet: str, character: str) -> str:
    if alphabet in _TEST or (alphabet == "Gurmukhi" and character > "character41"):
        return "test"
    return "val" if alphabet in _VALIDATION else "train"


def scribbles(characters: int) -> dict[str, np.ndarray]:
    """Generated stand-ins for each split: a few blots to a character, which move a little."""
    random = np.random.default_rng(0)
    blots = random.uniform(5, SIDE - 5, (3, characters, 1, 4, 2))
    blots = blots + random.normal(0, 0.5, (3, characters, 20, 4, 2))
    y, x = np.moveaxis(np.exp(-((blots[..., None] - np.arange(SIDE)) ** 2) / 8), -2, 0)
    ink = np.minimum(np.swapaxes(y, -1, -2) @ x, 1)
    return dict(zip(SPLITS, (255 * ink).astype(np.uint8)))


def sample(images: Array, ways: int, each: int, key: Array) -> dict[str, Array]:
    """A training task: `each` rounds of one drawing from every class, a little distorted.

    A character's four rotations and their mirror images count as eight classes.
    """
    keys, (characters, drawings) = jax.random.split(key, 4), images.shape[:2]
    # One class from each of `ways` stretches of a random circular order, so that none repeats.
    stretch = 8 * characters // ways
    chosen = stretch * jnp.arange(ways) + jax.random.randint(keys[0], (ways,), 0, stretch)
    chosen = (chosen + jax.random.randint(keys[1], (), 0, 8 * characters)) % (8 * characters)
    pose, character = jnp.divmod(chosen, characters)
    drawing = jnp.argsort(jax.random.uniform(keys[2], (drawings, ways)), axis=0)[:each]
    noise = jax.random.uniform(keys[3], (each * ways, 7), minval=-1.0)
    picked = images[character, drawing].reshape(-1, SIDE, SIDE)
    image = jax.vmap(_distort)(picked, jnp.tile(pose, each), noise)
    return {"image": image, "label": jnp.tile(jnp.arange(ways), each)}


def _distort(image: Array, pose: Array, noise: Array) -> Array:
    angle, mirror = pose % 4 * np.pi / 2 + _TURN * noise[0], 1 - 2 * (pose // 4)
    u, v = np.mgrid[:SIDE, :SIDE] - (SIDE - 1) / 2
    a, b, c, d = _STRETCH * noise[1:5]
    u, v = (1 + a) * u + b * v, c * u + (mirror + d) * v
    turned = (jnp.cos(angle) * u - jnp.sin(angle) * v, jnp.sin(angle) * u + jnp.cos(angle) * v)
    at = [axis + (SIDE - 1) / 2 + _SHIFT * shift for axis, shift in zip(turned, noise[5:])]
    return jax.scipy.ndimage.map_coordinates(image / 255, at, order=1)


def episodes(images: np.ndarray, n: int, ways: int, each: int, seed: int) -> dict[str, np.ndarray]:
    """Tasks to score, led by (task, row) and laid out as `sample` does, but not distorted."""
    random, (characters, drawings) = np.random.default_rng(seed), images.shape[:2]
    if characters < ways or drawings < each:
        raise DataError(f"Scoring needs {ways} characters in a split, of {each} drawings each.")
    character = np.argsort(random.random((n, 1, characters)))[..., :ways]
    drawing = np.argsort(random.random((n, drawings, ways)), axis=1)[:, :each]
    image = images[character, drawing].reshape(n, -1, SIDE, SIDE) / np.float32(255)
    return {"image": image, "label": np.tile(np.arange(ways), (n, each))}
