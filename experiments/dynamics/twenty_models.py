"""Twenty NumPyro models in everyday styles, each for one small data set (a task).

Every argument of a model is a column with one entry for each row. Each model is followed by a
NumPy simulator that draws a task from its prior and returns the columns and the true values of
the unobserved sample sites. Models whose only column is the outcome take their length from it.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array
from jax.scipy.special import logsumexp
from numpy.random import Generator
from numpyro.contrib.control_flow import scan
from numpyro.contrib.funsor import config_enumerate

Task = tuple[dict[str, np.ndarray], dict[str, np.ndarray]]


class Example(NamedTuple):
    model: Callable[..., object]
    kind: str
    ordered: bool  # whether the order of the rows matters
    simulate: Callable[[np.random.Generator, int], Task]


def _arrays(**values: object) -> dict[str, np.ndarray]:
    return {name: np.asarray(value) for name, value in values.items()}


def _expit(x: np.ndarray | float) -> np.ndarray:
    return 1 / (1 + np.exp(-x))


def _markov_chain(random: Generator, transition: np.ndarray, n: int) -> np.ndarray:
    """Draw the n states that follow a start in state 0."""
    states = [0]
    for _ in range(n):
        states.append(random.choice(len(transition), p=transition[states[-1]]))
    return np.array(states[1:])


def linear(age: Array, income: Array, spending: Array | None = None) -> None:
    """Linear regression on two standardised predictors."""
    a = numpyro.sample("a", dist.Normal(0.0, 1.0))
    b_age = numpyro.sample("b_age", dist.Normal(0.0, 0.5))
    b_income = numpyro.sample("b_income", dist.Normal(0.0, 0.5))
    sigma = numpyro.sample("sigma", dist.Exponential(1.0))
    mu = numpyro.deterministic("mu", a + b_age * age + b_income * income)
    numpyro.sample("obs", dist.Normal(mu, sigma), obs=spending)


def simulate_linear(random: Generator, n: int) -> Task:
    a, b_age, b_income = random.normal(0, [1, 0.5, 0.5])
    sigma = random.exponential()
    age, income = random.normal(size=(2, n))
    spending = random.normal(a + b_age * age + b_income * income, sigma)
    truth = _arrays(a=a, b_age=b_age, b_income=b_income, sigma=sigma)
    return _arrays(age=age, income=income, spending=spending), truth


def logistic(features: Array, labels: Array | None = None) -> None:
    """Logistic regression on a design matrix."""
    n, d = features.shape
    weights = numpyro.sample("weights", dist.Normal(0, 1).expand([d]).to_event(1))
    bias = numpyro.sample("bias", dist.Normal(0, 1))
    with numpyro.plate("data", n):
        numpyro.sample("labels", dist.Bernoulli(logits=features @ weights + bias), obs=labels)


def simulate_logistic(random: Generator, n: int) -> Task:
    weights, bias, features = random.normal(size=4), random.normal(), random.normal(size=(n, 4))
    labels = random.binomial(1, _expit(features @ weights + bias))
    return _arrays(features=features, labels=labels), _arrays(weights=weights, bias=bias)


def insurance_claims(risk: Array, exposure: Array, claims: Array | None = None) -> None:
    """Negative binomial regression with an exposure offset."""
    intercept = numpyro.sample("intercept", dist.Normal(1.0, 0.5))
    slope = numpyro.sample("slope", dist.Normal(0.0, 0.4))
    phi = numpyro.sample("phi", dist.Gamma(4.0, 0.8))
    mean = jnp.exp(intercept + slope * risk + jnp.log(exposure))
    with numpyro.plate("policies", len(risk)):
        numpyro.sample("claims", dist.NegativeBinomial2(mean, phi), obs=claims)


def simulate_insurance_claims(random: Generator, n: int) -> Task:
    intercept, slope, phi = random.normal(1, 0.5), random.normal(0, 0.4), random.gamma(4, 1.25)
    risk, exposure = random.normal(size=n), random.uniform(0.5, 3, n)
    claims = random.negative_binomial(
        phi, phi / (phi + exposure * np.exp(intercept + slope * risk))
    )
    truth = _arrays(intercept=intercept, slope=slope, phi=phi)
    return _arrays(risk=risk, exposure=exposure, claims=claims), truth


def growth_curve(age: Array, length: Array | None = None) -> None:
    """Growth towards an asymptote, with heavy-tailed errors."""
    limit = numpyro.sample("limit", dist.TruncatedNormal(3.0, 0.5, low=2.0))
    k = numpyro.sample("k", dist.Uniform(0.1, 0.8))
    noise = numpyro.sample("noise", dist.HalfNormal(0.2))
    expected = limit - (limit - 1.0) * jnp.exp(-k * age)
    numpyro.sample("length", dist.StudentT(4.0, expected, noise), obs=length)


def simulate_growth_curve(random: Generator, n: int) -> Task:
    limit = 0.0
    while limit < 2:
        limit = random.normal(3, 0.5)
    k, noise, age = random.uniform(0.1, 0.8), abs(random.normal(0, 0.2)), random.uniform(0, 12, n)
    length = limit - (limit - 1) * np.exp(-k * age) + noise * random.standard_t(4, n)
    return _arrays(age=age, length=length), _arrays(limit=limit, k=k, noise=noise)


def varying_intercepts(county: Array, floor: Array, y: Array | None = None) -> None:
    """Regression with a partially pooled intercept for each of four groups."""
    mu = numpyro.sample("mu", dist.Normal(1.0, 1.0))
    tau = numpyro.sample("tau", dist.HalfNormal(0.7))
    with numpyro.plate("counties", 4):
        alpha = numpyro.sample("alpha", dist.Normal(mu, tau))
    beta = numpyro.sample("beta", dist.Normal(-0.5, 0.5))
    sigma = numpyro.sample("sigma", dist.LogNormal(-0.5, 0.3))
    with numpyro.plate("houses", len(county)):
        numpyro.sample("y", dist.Normal(alpha[county] + beta * floor, sigma), obs=y)


def simulate_varying_intercepts(random: Generator, n: int) -> Task:
    mu, tau, beta = random.normal(1, 1), abs(random.normal(0, 0.7)), random.normal(-0.5, 0.5)
    alpha, sigma = random.normal(mu, tau, 4), random.lognormal(-0.5, 0.3)
    county, floor = random.integers(4, size=n), random.binomial(1, 0.3, n)
    y = random.normal(alpha[county] + beta * floor, sigma)
    truth = _arrays(mu=mu, tau=tau, alpha=alpha, beta=beta, sigma=sigma)
    return _arrays(county=county, floor=floor, y=y), truth


def meta_analysis(se: Array, estimate: Array | None = None) -> None:
    """Centred random-effects meta-analysis with known standard errors."""
    mu = numpyro.sample("mu", dist.Normal(0, 5))
    tau = numpyro.sample("tau", dist.HalfNormal(5))
    with numpyro.plate("studies", se.shape[0]):
        theta = numpyro.sample("theta", dist.Normal(mu, tau))
        numpyro.sample("obs", dist.Normal(theta, se), obs=estimate)


def simulate_meta_analysis(random: Generator, n: int) -> Task:
    mu, tau, se = random.normal(0, 5), abs(random.normal(0, 5)), random.uniform(2, 8, n)
    theta = random.normal(mu, tau, n)
    return _arrays(se=se, estimate=random.normal(theta, se)), _arrays(mu=mu, tau=tau, theta=theta)


def germination(water: Array, sown: Array, sprouted: Array | None = None) -> None:
    """Binomial regression with a non-centred effect for each observation."""
    b = numpyro.sample("b", dist.Normal(jnp.zeros(2), 0.8))
    sd = numpyro.sample("sd", dist.Exponential(2.0))
    with numpyro.plate("trays", len(sown)):
        z = numpyro.sample("z", dist.Normal())
        p = numpyro.deterministic("p", jax.nn.sigmoid(b[0] + b[1] * water + sd * z))
        numpyro.sample("sprouted", dist.Binomial(sown, probs=p), obs=sprouted)


def simulate_germination(random: Generator, n: int) -> Task:
    b, sd, z = random.normal(0, 0.8, 2), random.exponential(0.5), random.normal(size=n)
    water, sown = random.normal(size=n), random.integers(10, 41, n)
    sprouted = random.binomial(sown, _expit(b[0] + b[1] * water + sd * z))
    return _arrays(water=water, sown=sown, sprouted=sprouted), _arrays(b=b, sd=sd, z=z)


def ratings(x: Array, rating: Array | None = None) -> None:
    """Ordered logistic regression for a four-point scale."""
    effect = numpyro.sample("effect", dist.Normal(0, 1))
    base = dist.Normal(jnp.array([-1.2, 0.1, 0.1]), 0.4)
    cuts = numpyro.sample(
        "cuts", dist.TransformedDistribution(base, dist.transforms.OrderedTransform())
    )
    with numpyro.plate("respondents", x.shape[0]):
        numpyro.sample("rating", dist.OrderedLogistic(effect * x, cuts), obs=rating)


def simulate_ratings(random: Generator, n: int) -> Task:
    effect, raw, x = random.normal(), random.normal([-1.2, 0.1, 0.1], 0.4), random.normal(size=n)
    cuts = np.cumsum([raw[0], *np.exp(raw[1:])])
    rating = np.searchsorted(cuts, random.logistic(effect * x))
    return _arrays(x=x, rating=rating), _arrays(effect=effect, cuts=cuts)


def fishing(hours: Array, bait: Array, catch: Array | None = None) -> None:
    """Zero-inflated Poisson regression with a predictor in each part."""
    g = numpyro.sample("g", dist.Normal(-0.5, 0.7).expand([2]))
    b0 = numpyro.sample("b0", dist.Normal(0.5, 0.5))
    b1 = numpyro.sample("b1", dist.Normal(0.3, 0.2))
    gate, rate = jax.nn.sigmoid(g[0] + g[1] * bait), jnp.exp(b0 + b1 * hours)
    numpyro.sample("catch", dist.ZeroInflatedPoisson(gate, rate), obs=catch)


def simulate_fishing(random: Generator, n: int) -> Task:
    g, b0, b1 = random.normal(-0.5, 0.7, 2), random.normal(0.5, 0.5), random.normal(0.3, 0.2)
    hours, bait = random.uniform(0.5, 4, n), random.binomial(1, 0.5, n)
    zero = random.random(n) < _expit(g[0] + g[1] * bait)
    catch = np.where(zero, 0, random.poisson(np.exp(b0 + b1 * hours)))
    return _arrays(hours=hours, bait=bait, catch=catch), _arrays(g=g, b0=b0, b1=b1)


def survival(treated: Array, time: Array, event: Array) -> None:
    """Right-censored Weibull proportional hazards, with the likelihood written out."""
    k = numpyro.sample("k", dist.LogNormal(0.3, 0.25))
    b0 = numpyro.sample("b0", dist.Normal(-1.0, 0.5))
    log_hr = numpyro.sample("log_hr", dist.Normal(0.0, 0.6))
    eta = b0 + log_hr * treated
    log_hazard = eta + jnp.log(k) + (k - 1) * jnp.log(time)
    numpyro.factor("loglik", jnp.sum(event * log_hazard - jnp.exp(eta) * time**k))


def simulate_survival(random: Generator, n: int) -> Task:
    k, b0, log_hr = random.lognormal(0.3, 0.25), random.normal(-1, 0.5), random.normal(0, 0.6)
    treated, follow_up = random.binomial(1, 0.5, n), random.uniform(1, 5, n)
    failure = random.weibull(k, n) * np.exp(-(b0 + log_hr * treated) / k)
    time, event = np.minimum(failure, follow_up), (failure < follow_up).astype(int)
    return _arrays(treated=treated, time=time, event=event), _arrays(k=k, b0=b0, log_hr=log_hr)


@config_enumerate
def gaussian_mixture(data: Array | None = None) -> None:
    """Three normal components with a shared scale and enumerated assignments."""
    assert data is not None
    weights = numpyro.sample("weights", dist.Dirichlet(3.0 * jnp.ones(3)))
    scale = numpyro.sample("scale", dist.LogNormal(-0.2, 0.3))
    with numpyro.plate("components", 3):
        locs = numpyro.sample("locs", dist.Normal(jnp.array([-4.0, 0.0, 4.0]), 0.7))
    with numpyro.plate("data", len(data)):
        cluster = numpyro.sample("cluster", dist.Categorical(weights))
        numpyro.sample("obs", dist.Normal(locs[cluster], scale), obs=data)


def simulate_gaussian_mixture(random: Generator, n: int) -> Task:
    weights, scale = random.dirichlet([3, 3, 3]), random.lognormal(-0.2, 0.3)
    locs, cluster = random.normal([-4, 0, 4], 0.7), random.choice(3, n, p=weights)
    truth = _arrays(weights=weights, scale=scale, locs=locs, cluster=cluster)
    return _arrays(data=random.normal(locs[cluster], scale)), truth


def line_with_outliers(x: Array, yerr: Array, y: Array | None = None) -> None:
    """A straight line with known errors, mixed with a broad background."""
    m = numpyro.sample("m", dist.Normal(0.0, 1.0))
    c = numpyro.sample("c", dist.Normal(0.0, 1.0))
    bad = numpyro.sample("bad", dist.Beta(2.0, 10.0))
    spread = numpyro.sample("spread", dist.LogNormal(1.3, 0.3))
    which = dist.Categorical(probs=jnp.array([1 - bad, bad]))
    parts = [dist.Normal(m * x + c, yerr), dist.Normal(0.0, jnp.hypot(spread, yerr))]
    with numpyro.plate("points", len(x)):
        numpyro.sample("y", dist.MixtureGeneral(which, parts), obs=y)


def simulate_line_with_outliers(random: Generator, n: int) -> Task:
    (m, c), bad, spread = random.normal(size=2), random.beta(2, 10), random.lognormal(1.3, 0.3)
    x, yerr = random.uniform(-2, 2, n), random.uniform(0.2, 0.6, n)
    background = random.normal(0, np.hypot(spread, yerr))
    y = np.where(random.random(n) < bad, background, random.normal(m * x + c, yerr))
    return _arrays(x=x, yerr=yerr, y=y), _arrays(m=m, c=c, bad=bad, spread=spread)


def occupancy(forest: Array, detections: Array | None = None) -> None:
    """Site occupancy with imperfect detection over four visits."""
    beta = numpyro.sample("beta", dist.Normal(jnp.zeros(2), 1.0).to_event(1))
    p = numpyro.sample("p", dist.Beta(4, 4))
    with numpyro.plate("sites", len(forest), dim=-2):
        psi = jax.nn.sigmoid(beta[0] + beta[1] * forest[:, None])
        z = numpyro.sample("z", dist.Bernoulli(psi), infer={"enumerate": "parallel"})
        with numpyro.plate("visits", 4, dim=-1):
            numpyro.sample("detections", dist.Bernoulli(z * p), obs=detections)


def simulate_occupancy(random: Generator, n: int) -> Task:
    beta, p, forest = random.normal(size=2), random.beta(4, 4), random.normal(size=n)
    z = random.binomial(1, _expit(beta[0] + beta[1] * forest))[:, None]
    detections = random.binomial(1, z * p, (n, 4))
    return _arrays(forest=forest, detections=detections), _arrays(beta=beta, p=p, z=z)


def poisson_hmm(counts: Array | None = None) -> None:
    """Two-state hidden Markov model for counts, with enumerated states."""
    assert counts is not None
    trans = numpyro.sample("trans", dist.Dirichlet(2.0 + 8.0 * jnp.eye(2)).to_event(1))
    rates = numpyro.sample("rates", dist.LogNormal(jnp.array([0.7, 2.3]), 0.3).to_event(1))

    def step(previous: Array, count: Array) -> tuple[Array, None]:
        state = numpyro.sample(
            "state", dist.Categorical(trans[previous]), infer={"enumerate": "parallel"}
        )
        numpyro.sample("count", dist.Poisson(rates[state]), obs=count)
        return state, None

    scan(step, jnp.array(0), counts)


def simulate_poisson_hmm(random: Generator, n: int) -> Task:
    trans = np.array([random.dirichlet([10, 2]), random.dirichlet([2, 10])])
    rates, state = random.lognormal([0.7, 2.3], 0.3), _markov_chain(random, trans, n)
    truth = _arrays(trans=trans, rates=rates, state=state)
    return _arrays(counts=random.poisson(rates[state])), truth


def regime_switching(y: Array) -> None:
    """Two-state Gaussian hidden Markov model, summed by a hand-written forward pass."""
    with numpyro.plate("regimes", 2):
        stay = numpyro.sample("stay", dist.Beta(12.0, 2.0))
        mu = numpyro.sample("mu", dist.Normal(jnp.array([-1.5, 1.5]), 0.5))
        sigma = numpyro.sample("sigma", dist.InverseGamma(8.0, 6.0))
    log_trans = jnp.log(jnp.array([[stay[0], 1 - stay[0]], [1 - stay[1], stay[1]]]))
    log_emit = dist.Normal(mu, sigma).log_prob(y[:, None])

    def forward(log_alpha: Array, emit: Array) -> tuple[Array, None]:
        return logsumexp(log_alpha[:, None] + log_trans, axis=0) + emit, None

    log_alpha, _ = jax.lax.scan(forward, log_trans[0] + log_emit[0], log_emit[1:])
    numpyro.factor("marginal", logsumexp(log_alpha))


def simulate_regime_switching(random: Generator, n: int) -> Task:
    stay, mu = random.beta(12, 2, 2), random.normal([-1.5, 1.5], 0.5)
    sigma = 6 / random.gamma(8, size=2)
    state = _markov_chain(random, np.array([[stay[0], 1 - stay[0]], [1 - stay[1], stay[1]]]), n)
    return _arrays(y=random.normal(mu[state], sigma[state])), _arrays(stay=stay, mu=mu, sigma=sigma)


def stochastic_volatility(returns: Array | None = None) -> None:
    """Student-t returns whose log volatility follows a random walk."""
    assert returns is not None
    step = numpyro.sample("step", dist.Gamma(4.0, 40.0))
    nu = numpyro.sample("nu", dist.Gamma(8.0, 0.8))
    log_vol = numpyro.sample("log_vol", dist.GaussianRandomWalk(step, num_steps=len(returns)))
    numpyro.sample("returns", dist.StudentT(nu, 0.0, jnp.exp(log_vol)), obs=returns)


def simulate_stochastic_volatility(random: Generator, n: int) -> Task:
    step, nu = random.gamma(4, 1 / 40), random.gamma(8, 1.25)
    log_vol = np.cumsum(random.normal(0, step, n))
    returns = np.exp(log_vol) * random.standard_t(nu, n)
    return _arrays(returns=returns), _arrays(step=step, nu=nu, log_vol=log_vol)


def state_space(control: Array, y: Array | None = None) -> None:
    """A latent first-order process, driven by an input and measured with noise."""
    rho = numpyro.sample("rho", dist.Beta(8, 3))
    gain = numpyro.sample("gain", dist.Normal(0, 0.5))
    q = numpyro.sample("q", dist.LogNormal(-1.0, 0.4))
    r = numpyro.sample("r", dist.LogNormal(-0.7, 0.4))

    def transition(previous: Array, u: Array) -> tuple[Array, Array]:
        x = numpyro.sample("x", dist.Normal(rho * previous + gain * u, q))
        return x, x

    _, path = scan(transition, jnp.zeros(()), control)
    numpyro.sample("y", dist.Normal(path, r), obs=y)


def simulate_state_space(random: Generator, n: int) -> Task:
    rho, gain, (q, r) = random.beta(8, 3), random.normal(0, 0.5), random.lognormal([-1, -0.7], 0.4)
    control = random.normal(size=n)
    x = random.normal(gain * control, q)
    for t in range(1, n):
        x[t] += rho * x[t - 1]
    return _arrays(control=control, y=random.normal(x, r)), _arrays(
        rho=rho, gain=gain, q=q, r=r, x=x
    )


def ar2(y: Array | None = None) -> None:
    """Second-order autoregression from rest, kept stationary by partial autocorrelations."""
    assert y is not None
    const = numpyro.sample("const", dist.Normal(0, 0.5))
    pacf = numpyro.sample("pacf", dist.Uniform(-0.8, 0.8), sample_shape=(2,))
    sigma = numpyro.sample("sigma", dist.HalfNormal(1))
    phi = numpyro.deterministic("phi", jnp.array([pacf[0] * (1 - pacf[1]), pacf[1]]))

    def step(lags: Array, observed: Array) -> tuple[Array, None]:
        value = numpyro.sample("y", dist.Normal(const + phi @ lags, sigma), obs=observed)
        return jnp.array([value, lags[0]]), None

    scan(step, jnp.zeros(2), y)


def simulate_ar2(random: Generator, n: int) -> Task:
    const, pacf, sigma = random.normal(0, 0.5), random.uniform(-0.8, 0.8, 2), abs(random.normal())
    y = [0.0, 0.0]
    for _ in range(n):
        y.append(random.normal(const + pacf[0] * (1 - pacf[1]) * y[-1] + pacf[1] * y[-2], sigma))
    return _arrays(y=y[2:]), _arrays(const=const, pacf=pacf, sigma=sigma)


def q_learning(reward: Array, choice: Array | None = None) -> None:
    """Delta-rule learning and softmax choice on a two-armed bandit."""
    assert choice is not None
    alpha = numpyro.sample("alpha", dist.Beta(2.0, 4.0))
    beta = numpyro.sample("beta", dist.Gamma(4.0, 1.0))

    def update(q: Array, trial: tuple[Array, Array]) -> tuple[Array, Array]:
        arm, payoff = trial
        return q.at[arm].add(alpha * (payoff - q[arm])), q

    _, values = jax.lax.scan(update, jnp.full(2, 0.5), (choice, reward))
    with numpyro.plate("trials", len(reward)):
        numpyro.sample("choice", dist.Categorical(logits=beta * values), obs=choice)


def simulate_q_learning(random: Generator, n: int) -> Task:
    alpha, beta, q = random.beta(2, 4), random.gamma(4), np.full(2, 0.5)
    payout = random.permutation([0.25, 0.75])
    choice, reward = np.zeros((2, n), dtype=int)
    for t in range(n):
        arm = choice[t] = random.binomial(1, _expit(beta * (q[1] - q[0])))
        reward[t] = random.binomial(1, payout[arm])
        q[arm] += alpha * (reward[t] - q[arm])
    return _arrays(reward=reward, choice=choice), _arrays(alpha=alpha, beta=beta)


def gaussian_process(x: Array, y: Array | None = None) -> None:
    """Gaussian process regression with a squared-exponential kernel."""
    amp = numpyro.sample("amp", dist.LogNormal(0.0, 0.4))
    ell = numpyro.sample("ell", dist.LogNormal(0.0, 0.4))
    noise = numpyro.sample("noise", dist.LogNormal(-1.2, 0.4))
    cov = amp**2 * jnp.exp(-0.5 * ((x[:, None] - x) / ell) ** 2) + noise**2 * jnp.eye(len(x))
    numpyro.sample("y", dist.MultivariateNormal(jnp.zeros(len(x)), cov), obs=y)


def simulate_gaussian_process(random: Generator, n: int) -> Task:
    (amp, ell, noise), x = random.lognormal([0, 0, -1.2], 0.4), random.uniform(-3, 3, n)
    cov = amp**2 * np.exp(-(np.subtract.outer(x, x) ** 2) / (2 * ell**2)) + noise**2 * np.eye(n)
    y = np.linalg.cholesky(cov) @ random.normal(size=n)
    return _arrays(x=x, y=y), _arrays(amp=amp, ell=ell, noise=noise)


EXAMPLES: list[Example] = [
    Example(linear, "linear regression", False, simulate_linear),
    Example(logistic, "logistic regression", False, simulate_logistic),
    Example(insurance_claims, "negative binomial regression", False, simulate_insurance_claims),
    Example(growth_curve, "nonlinear regression, Student-t errors", False, simulate_growth_curve),
    Example(varying_intercepts, "multilevel regression", False, simulate_varying_intercepts),
    Example(meta_analysis, "normal effect for each row, centred", False, simulate_meta_analysis),
    Example(germination, "binomial, effect for each row, non-centred", False, simulate_germination),
    Example(ratings, "ordinal regression", False, simulate_ratings),
    Example(fishing, "zero-inflated Poisson regression", False, simulate_fishing),
    Example(survival, "censored survival, hand-written likelihood", False, simulate_survival),
    Example(gaussian_mixture, "Gaussian mixture, enumerated", False, simulate_gaussian_mixture),
    Example(line_with_outliers, "regression, outlier mixture", False, simulate_line_with_outliers),
    Example(occupancy, "site occupancy, enumerated", False, simulate_occupancy),
    Example(poisson_hmm, "hidden Markov model, Poisson emissions", True, simulate_poisson_hmm),
    Example(regime_switching, "hidden Markov model, forward pass", True, simulate_regime_switching),
    Example(stochastic_volatility, "stochastic volatility", True, simulate_stochastic_volatility),
    Example(state_space, "linear Gaussian state-space model", True, simulate_state_space),
    Example(ar2, "second-order autoregression", True, simulate_ar2),
    Example(q_learning, "reinforcement learning, two-armed bandit", True, simulate_q_learning),
    Example(gaussian_process, "Gaussian process regression", False, simulate_gaussian_process),
]
