"""The MAML family, against finite differences and steps worked by hand."""

import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
import pandas as pd
import pytest
from numpyro.contrib.module import flax_module
from scipy import stats

import metabayes_jax as mb
from metabayes_jax import baselines
from metabayes_jax.baselines.inner import descend
from metabayes_jax.baselines.maml import Initialisation
from metabayes_jax.baselines.points import select, to_point
from metabayes_jax.baselines.rates import hypergradient
from metabayes_jax.data.tasks import Ragged, Rows
from metabayes_jax.fitting import outer_loop
from metabayes_jax.fitting.episodes import Episode, Episodes
from metabayes_jax.model.program import Program
from metabayes_jax.model.written import initial_params, written_gaussian

RATE = 0.1
SHAPES = {"x": (), "y": ()}


def line(x, y=None):
    a = numpyro.sample("a", dist.Normal(0.3, 1.0))
    b = numpyro.sample("b", dist.Normal(-0.2, 1.0))
    numpyro.sample("y", dist.Normal(a + b * x, 1.0), obs=y)


def curve(x, y=None):
    hidden = jnp.tanh(x[:, None] * numpyro.param("w", np.array([0.5, -1.0])))
    numpyro.sample("y", dist.Normal(hidden @ numpyro.param("v", np.array([1.0, 0.3])), 1), obs=y)


def flax_network(x, y=None):
    net = flax_module("net", Network(), input_shape=(1, 1))
    numpyro.sample("y", dist.Normal(net(x[:, None])[:, 0], 1.0), obs=y)


class Network(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(1)(jnp.tanh(nn.LayerNorm()(nn.Dense(24)(x))))


def rows(x, y):
    return Rows({"x": np.array(x, float), "y": np.array(y, float)}, {"y": np.ones(len(x), bool)})


EPISODE = Episode(rows([-1, 0.5, 2], [0.2, 1.1, 2.5]), rows([-0.5, 1.5], [0.4, 2.2]))
START = np.array([0.3, -0.2])


def design(part):
    return np.column_stack([np.ones(len(part.real)), part.columns["x"]])


def slope(part, theta):
    """The gradient of `line`'s mean loss."""
    return design(part).T @ (design(part) @ theta - part.columns["y"]) / len(part.real)


def loss(part, theta):
    return np.mean((design(part) @ theta - part.columns["y"]) ** 2 + np.log(2 * np.pi)) / 2


def stepped(theta, steps, rate=RATE):
    for _ in range(steps):
        theta = theta - rate * slope(EPISODE.support, theta)
    return theta


def outer(method, model=line):
    """The method's first weights, and its loss and gradient on `EPISODE`, in float64."""
    with jax.enable_x64(True):
        program = Program(model, SHAPES)
        phi = initial_params(program)
        start = to_point(program, np.append(written_gaussian(program, phi).mean, phi))
        weights = method._weights(program, start, RATE, np.random.default_rng(0))
    compiled = jax.jit(
        jax.value_and_grad(lambda w, step: method._outer_loss(program, {}, w, EPISODE, step, None))
    )

    def evaluate(weights, step=0):
        with jax.enable_x64(True):
            return jax.device_get(compiled(weights, step))

    return weights, evaluate


def pair(tree):
    return np.array([tree["a"], tree["b"]])


def lines(n=60, size=8, seed=0, centre=0.0, unit=1.0):
    random = np.random.default_rng(seed)
    x = random.normal(size=(n, size))
    y = random.normal(2, 2, (n, 1)) + random.normal(1, 0.3, (n, 1)) * x
    y += 0.5 * random.normal(size=x.shape)
    task = np.repeat(np.arange(n), size)
    return pd.DataFrame({"task": task, "x": centre + unit * x.ravel(), "y": unit * y.ravel()})


def split(frame, shots=5):
    first = frame.groupby("task").cumcount() < shots
    return frame[first], frame[~first]


def error(prior, frame):
    support, query = split(frame)
    return np.mean((prior.adapt(support).predict(query, level=None)["mean"] - query["y"]) ** 2)


def test_meta_gradient_matches_finite_differences_and_differs_from_first_order():
    weights, maml = outer(baselines.MAML(rate=RATE, inner_steps=2), curve)
    gradient = maml(weights)[1]["start"]
    for name, i in [("w", 0), ("w", 1), ("v", 0), ("v", 1)]:
        nudge = 1e-6 * np.eye(2)[i]
        up, down = (
            maml({"start": weights["start"] | {name: weights["start"][name] + shift}})[0]
            for shift in (nudge, -nudge)
        )
        assert gradient[name][i] == pytest.approx((up - down) / 2e-6, rel=1e-6)
    first = outer(baselines.FOMAML(rate=RATE, inner_steps=2), curve)[1](weights)[1]["start"]
    assert np.abs(first["v"] - gradient["v"]).max() > 0.01


def test_first_order_methods_follow_their_papers():
    weights, fomaml = outer(baselines.FOMAML(rate=RATE, inner_steps=3))
    adapted = stepped(START, 3)
    np.testing.assert_allclose(pair(fomaml(weights)[1]["start"]), slope(EPISODE.query, adapted))
    value, gradient = outer(baselines.Reptile(rate=RATE, inner_steps=3))[1](weights)
    np.testing.assert_allclose(pair(gradient["start"]), START - adapted)
    assert value == pytest.approx(loss(EPISODE.query, adapted))


def test_learned_rates_follow_their_hypergradients():
    expected = -slope(EPISODE.query, stepped(START, 1)) * slope(EPISODE.support, START)
    weights, meta_sgd = outer(baselines.MetaSGD(rate=RATE))
    np.testing.assert_allclose(pair(meta_sgd(weights)[1]["rates"]), expected)
    weights, alpha = outer(baselines.AlphaMAML(rate=RATE))
    chain = RATE * np.log(RATE) / weights["log_rate"]
    assert alpha(weights)[1]["log_rate"] == pytest.approx(expected.sum() * chain)


@pytest.mark.parametrize(("second", "factor"), [(1.0, np.exp(0.1)), (-1.0, np.exp(-0.1))])
def test_outer_rate_grows_while_gradients_agree(second, factor):
    optimizer = hypergradient(optax.sgd(0.5), 0.1)
    _, memory = optimizer.update(jnp.ones(()), optimizer.init(jnp.zeros(())))
    update, _ = optimizer.update(jnp.array(second), memory)
    assert update == pytest.approx(-0.5 * second * factor)


def test_maml_plus_plus_anneals_its_loss_and_derivative_order():
    method = baselines.MAMLPlusPlus(rate=RATE, inner_steps=2, multi_step=10, first_order=20)
    weights, evaluate = outer(method)
    weights["rates"] = dict.fromkeys("ab", np.array([RATE, 0.3]))
    path = [stepped(START, 1), stepped(stepped(START, 1), 1, 0.3)]
    losses = [loss(EPISODE.query, theta) for theta in path]
    assert evaluate(weights, 0)[0] == pytest.approx(np.mean(losses))
    assert evaluate(weights, 10)[0] == pytest.approx(losses[1])
    first = slope(EPISODE.query, path[1])
    hessian = design(EPISODE.support).T @ design(EPISODE.support) / 3
    second = (np.eye(2) - RATE * hessian) @ (np.eye(2) - 0.3 * hessian) @ first
    np.testing.assert_allclose(pair(evaluate(weights, 19)[1]["start"]), first)
    np.testing.assert_allclose(pair(evaluate(weights, 20)[1]["start"]), second)


def test_per_step_sites_have_a_copy_for_each_step():
    method = baselines.MAMLPlusPlus(rate=RATE, inner_steps=1, per_step="a")
    weights, evaluate = outer(method)
    weights["copies"]["a"] = np.array([0.3, 5.0])
    expected = loss(EPISODE.query, np.array([5.0, stepped(START, 1)[1]]))
    assert evaluate(weights)[0] == pytest.approx(expected)


def test_contexts_match_a_context_joined_to_the_input():
    weights, cavia = outer(baselines.CAVIA(rate=RATE, context=3, adapt="a"))
    matrix, gradient = weights["context"]["$matrix.a"], slope(EPISODE.support, START)
    shift = np.array([-RATE * gradient[0] * matrix @ matrix, 0.0])
    value, learned = cavia(weights)
    assert value == pytest.approx(loss(EPISODE.query, START + shift))
    assert not learned["context"]["$context"].any()
    weights, both = outer(baselines.BiasTransformation(rate=RATE, context=3, biases="a"))
    value, learned = both(weights)
    assert value == pytest.approx(loss(EPISODE.query, stepped(START, 1) + shift))
    assert learned["context"]["$context"].all()


def test_adam_in_the_inner_loop_has_a_finite_derivative_at_a_zero_gradient():
    def end(point):
        moved, _ = descend(lambda p, _: p[0] ** 2, point, lambda _: 0.1, 2, direction="adam")
        return moved.sum()

    value, gradient = jax.jit(jax.value_and_grad(end))(jnp.array([1.0, 0.0]))
    # The gradients are 2 and 1.8, and each is divided by the corrected root of their mean square.
    second = 1.8 / np.sqrt((0.999 * 2**2 + 1.8**2) / 1.999)
    assert value == pytest.approx(1 - 0.1 - 0.1 * second, abs=1e-4)
    assert np.isfinite(gradient).all()


def test_rematerialising_a_long_inner_loop_saves_memory():
    x = np.linspace(-1, 1, 500, dtype=np.float32)[:, None]

    def run(remat):
        def end(point):
            def inner(p, _):
                return jnp.mean(jnp.tanh(x * p) ** 2)

            return descend(inner, point, lambda _: 0.1, 100, remat=remat)[0].sum()

        compiled = jax.jit(jax.grad(end)).lower(jnp.ones(20)).compile()
        return compiled(jnp.ones(20)), compiled.memory_analysis().temp_size_in_bytes

    (stored, large), (recomputed, small) = run(False), run(True)
    np.testing.assert_allclose(stored, recomputed, rtol=1e-4)
    assert small < large / 10


def test_episodes_never_repeat_a_row_and_keep_one_to_query():
    sizes = np.array([2, 3, 7, 40])
    tasks = Ragged(rows(range(sizes.sum()), np.repeat(range(4), sizes)), sizes, pd.RangeIndex(4))
    drawn = Episodes(3, 5, 1).from_tasks(tasks, (200,), 0)
    for i in range(200):
        parts = [part.at(i).at(part.real[i]).columns for part in drawn]
        x, owner = (np.concatenate([part[k] for part in parts]) for k in "xy")
        size = sizes[int(owner[0])]
        assert len(set(owner)) == 1
        assert len(set(x)) == len(x) == min(size, 8)
        assert len(parts[0]["x"]) == min(size - 1, 3)


@pytest.fixture(scope="module")
def fitted():
    return mb.fit(line, lines(), method=baselines.MAML(rate=RATE), steps=200)


def test_adapting_takes_plain_gradient_steps_whose_number_can_change(fitted):
    start = fitted.summary()["mean"].to_numpy()
    support = pd.DataFrame(EPISODE.support.columns).assign(task=0)
    query = pd.DataFrame(EPISODE.query.columns).assign(task=0)
    for prior, steps in [(fitted, 1), (baselines.with_test_steps(fitted, 7), 7)]:
        found = prior.adapt(support).predict(query, level=None)
        expected = design(EPISODE.query) @ stepped(start, steps)
        np.testing.assert_allclose(found["mean"], expected, rtol=1e-5)
        np.testing.assert_allclose(found["sd"], 1.0, rtol=1e-5)


def test_longer_training_reuses_the_same_compiled_block(fitted):
    """So memory does not grow with the number of outer steps."""
    compiled = outer_loop._steps._cache_size()
    longer = mb.fit(line, lines(), method=fitted.method, steps=1234)
    assert outer_loop._steps._cache_size() == compiled
    assert len(longer.info["objective"]) == 1234


@pytest.mark.filterwarnings("ignore:.*outside its training range")
def test_diverging_steps_warn_and_leave_the_start(fitted):
    wild = pd.DataFrame({"task": 0, "x": [1e3, -2e3], "y": [1.0, 2.0]})
    with pytest.warns(mb.MetaBayesWarning, match="diverged"):
        found = fitted.adapt(wild).predict(wild, level=None)
    np.testing.assert_allclose(found["mean"], fitted.predict(wild, level=None)["mean"])


def test_a_blow_up_that_ends_in_dead_units_still_counts():
    def hinge(x, y=None):
        numpyro.sample("y", dist.Normal(numpyro.param("v", 1.0) * bent(x), 1.0), obs=y)

    def bent(x):
        return jax.nn.relu(numpyro.param("w", 1.0) * x)

    # The loss goes from 0.5 to above 2,000, and then back to 2 with a large negative w.
    program, method = Program(hinge, SHAPES), baselines.MAML(rate=7.5, test_steps=2)
    state = Initialisation(None, {"start": {"v": np.float32(1), "w": np.float32(1)}}, {})
    adapted = jax.jit(lambda: method.infer(program, state, rows([1], [2]), None))()
    assert adapted.flags["diverged"]
    assert adapted.belief == {"v": 1, "w": 1}


def test_defaults_suit_a_model_in_raw_units():
    def raw(x, y=None):
        a, b = (numpyro.sample(name, dist.Normal(0.0, 1.0)) for name in "ab")
        noise = numpyro.param("noise", 1.0, constraint=dist.constraints.positive)
        numpyro.sample("y", dist.Normal(a + b * x, noise), obs=y)

    prior = mb.fit(raw, lines(centre=900, unit=100), method=baselines.MAML())
    # In these units the noise variance is 0.25, and one line for all tasks scores 4.3.
    assert error(prior, lines(seed=1, centre=900, unit=100)) / 100**2 < 0.55
    assert 45 < prior.params["noise"] < 80


def latent_network(widths, activation, mean=0.0):
    def model(x, y=None):
        h = x[:, None]
        for i, shape in enumerate(zip((1, *widths), (*widths, 1))):
            weights = numpyro.sample(f"w{i}", dist.Normal(mean, 0.5).expand(shape))
            bias = numpyro.sample(f"b{i}", dist.Normal(0.0, 0.5).expand(shape[1:]))
            h = (activation(h) if i else h) @ weights + bias
        numpyro.sample("y", dist.Normal(h[:, 0], 1.0), obs=y)

    return model


def formula(mean, law=dist.Normal):
    def model(x, y=None):
        a, b, c = (numpyro.sample(name, law(0.0, 1.0)) for name in "abc")
        numpyro.sample("y", dist.Normal(mean(x, a, b, c), 1.0), obs=y)

    return model


def softmax_line(x, y=None):
    a, b = (numpyro.sample(name, dist.Normal(0.0, 1.0).expand([5])) for name in "ab")
    numpyro.sample("y", dist.Categorical(logits=a + b * x[:, None]), obs=y)


TWO_CLASSES = lines().assign(y=lambda frame: (frame["y"] > 2) * 1)


def first_weights(model, seed=0, method=None):
    method = method or baselines.MAML(rate=RATE)
    state = mb.fit(model, TWO_CLASSES, method=method, steps=0, seed=seed)._learned.state
    return state.weights["start"]


@pytest.mark.parametrize(
    ("widths", "activation", "mean", "method"),
    [
        ((30, 30), jax.nn.relu, 0.0, baselines.Recurrent(width=4)),
        ((100,), jax.nn.sigmoid, 0.2, baselines.MAML(rate=RATE)),
    ],
)
def test_a_network_of_latents_starts_from_a_seeded_draw(widths, activation, mean, method):
    model = latent_network(widths, activation, mean)
    start, again, other = (first_weights(model, seed, method) for seed in (0, 0, 1))
    assert start.pop(f"b{len(widths)}") == 0  # the output's bias has a gradient of its own
    gaps = np.concatenate([np.ravel(v) - mean * (k[0] == "w") for k, v in start.items()])
    assert stats.kstest(gaps, stats.norm(0, 0.5).cdf).pvalue > 0.001
    np.testing.assert_array_equal(start["w0"], again["w0"])
    assert np.all(start["w0"] != other["w0"])


@pytest.mark.parametrize(
    ("model", "drawn"),
    [
        (formula(lambda x, a, b, c: a * b * x + c, dist.Laplace), "ab"),
        (formula(lambda x, a, b, c: a * jnp.exp(b * x) + 0 * c), ""),
        (formula(lambda x, a, b, c: a + b + c * x), ""),
        (softmax_line, ""),
    ],
    ids=["product", "curve", "repeated", "absent classes"],
)
def test_only_the_latents_of_a_saddle_are_drawn(model, drawn):
    one, other = first_weights(model, 0), first_weights(model, 1)
    assert "".join(name for name in sorted(one) if np.any(one[name] != other[name])) == drawn


@pytest.mark.slow
def test_maml_learns_a_small_network_of_latents():
    random = np.random.default_rng(0)
    x, height = random.normal(size=(60, 8)), random.normal(2, 1, (60, 1))
    task = np.arange(60).repeat(8)
    frame = pd.DataFrame({"task": task, "x": x.ravel(), "y": np.ravel(height * np.tanh(2 * x))})
    prior = mb.fit(latent_network((4,), jnp.tanh), frame, method=baselines.MAML(), steps=600)
    one_curve = np.mean(((height - height.mean()) * np.tanh(2 * x)) ** 2)
    assert error(prior, frame) < one_curve / 3


@pytest.mark.slow
def test_a_flax_head_adapts_alone_and_survives_saving(tmp_path):
    method = baselines.MetaSGD(adapt="*Dense_1*", learning_rate=0.01)
    prior = mb.fit(flax_network, lines(), method=method, steps=300)
    assert error(prior, lines(seed=1)) < 0.7
    support, query = split(lines(seed=1))
    posterior = prior.adapt(support)
    draws, shared = posterior.sample(1)["net$params"], prior.params["net$params"]
    np.testing.assert_allclose(np.ptp(draws["Dense_0"]["kernel"], axis=1), 0.0)
    assert np.abs(draws["Dense_1"]["kernel"] - shared["Dense_1"]["kernel"]).max() > 0.01
    prior.save(tmp_path / "prior")
    loaded = mb.load(tmp_path / "prior", model=flax_network)
    assert loaded.method == method
    together = posterior.predict(query, level=None)["mean"]
    others_moved = query.assign(x=query["x"].where(query.index == query.index[0], 9.0))
    alone = loaded.adapt(support).predict(others_moved, level=None)["mean"]
    assert alone.iloc[0] == together.iloc[0]


def test_sites_are_chosen_by_name_or_pattern():
    program = Program(flax_network, SHAPES)
    assert select(program, None) == select(program, ["net"])
    assert select(program, ["*Norm*"]) == [f"net$params.LayerNorm_0.{k}" for k in ("bias", "scale")]
    assert baselines.CAVIA()._shifted(program) == ["net$params.Dense_0.bias"]
    assert dataclasses.replace(baselines.MAML(adapt="net"), shots=2).adapt == ("net",)
    with pytest.raises(mb.ModelError, match="no site 'nett'"):
        select(program, ["nett"])


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (baselines.MAML, {"rate": 0}),
        (baselines.MAML, {"inner_steps": 0}),
        (baselines.MAML, {"test_steps": -1}),
        (baselines.MAML, {"optimizer": optax.adam}),
        (baselines.Reptile, {"inner": "newton"}),
        (baselines.AlphaMAML, {"hyper_rate": np.nan}),
        (baselines.MAMLPlusPlus, {"first_order": 0.5}),
        (baselines.CAVIA, {"context": 0}),
    ],
)
def test_bad_options_are_named(kind, options):
    with pytest.raises(mb.ModelError, match=next(iter(options))):
        kind(**options)


def test_unusable_models_and_tasks_are_refused():
    def switch(x, y=None):
        numpyro.sample("y", dist.Normal(numpyro.sample("on", dist.Bernoulli(0.5)) * x, 1), obs=y)

    with pytest.raises(mb.ModelError, match="discrete latent 'on'"):
        mb.fit(switch, lines(), method=baselines.MAML())
    with pytest.raises(mb.DataError, match="at least two rows"):
        mb.fit(line, lines(size=1), method=baselines.MAML(rate=RATE))
