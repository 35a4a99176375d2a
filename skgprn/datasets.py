"""Synthetic problems drawn from the models' priors, and two public data sets."""

import os
from collections.abc import Callable
from pathlib import Path

import numpy as np
from scipy.io import arff
from scipy.special import logsumexp
from scipy.stats import norm
from sklearn.datasets import fetch_file, get_data_home
from sklearn.utils import Bunch, gen_batches

from skgprn._arrays import Array
from skgprn._seeds import Seed, as_generator

__all__ = ["fetch_jura", "fetch_milan_mortality", "make_gprn", "make_log_sum_exp", "make_peaks"]

_N_FREQUENCIES = 256  # they match a kernel to about 0.04 of its variance
_CHUNK_ROWS = 2048  # 4 MB of phases

# The eight Gaussian densities in Neal's test function.
_PEAK_WEIGHTS = 3, 2, 1, 1, 1, 1, 1, 1
_PEAK_CENTRES = 2.0, -1.0, -2.2, -1.8, -2.0, 1.7, 1.9, 2.2
_PEAK_WIDTHS = 1.0, 1.5, 0.05, 0.04, 0.07, 0.08, 0.06, 0.07

_JURA = (
    "https://raw.githubusercontent.com/tsoumakas/mulan/"
    "43f6389095ad71984264db4387a8074b22bc7d4a/data/multi-target/jura.arff",
    "78ce7655f49073e3622ef7ba25657b3900a2b279ba3d48cb82e353e56bac3d2a",
)
_JURA_TRAINING_SITES = 259
_JURA_LABELS = {
    "Landuse": ["Forest", "Pasture", "Meadow", "Tillage"],
    "Rock": ["Argovian", "Kimmeridgian", "Sequanian", "Portlandian", "Quaternary"],
}
_MILAN = (
    "https://raw.githubusercontent.com/cran/SemiPar/"
    "85280c37a01d525e516a7f66545f097ac43ed128/data/milan.mort.txt.gz",
    "6ffb625c4f210a0f944ca9eda85a5fe12fc30606b4cd6012a054c0c48352504b",
)


def make_peaks(
    n_samples: int = 201, *, noise: float = 0.1, random_state: Seed = None
) -> tuple[Array, Array]:
    """Make Neal's (2005) test problem: a smooth curve with two groups of three sharp peaks.

    Parameters
    ----------
    n_samples : int, default=201
        Number of evenly spaced points on [-3, 3].
    noise : float, default=0.1
        Standard deviation of the Gaussian noise. Zero gives the true function.
    random_state : int, RandomState, Generator or None, default=None
        Seed of the noise.

    Returns
    -------
    X : ndarray of shape (n_samples, 1)
        The grid.
    y : ndarray of shape (n_samples,)
        The log of a sum of eight Gaussian densities, plus noise.

    Examples
    --------
    >>> from skgprn.datasets import make_peaks
    >>> X, y = make_peaks(noise=0)
    >>> X.shape, float(X[y.argmax(), 0].round(2))
    ((201, 1), -1.8)
    """
    X = np.linspace(-3, 3, n_samples)[:, None]
    signal = np.log(norm.pdf(X, _PEAK_CENTRES, _PEAK_WIDTHS) @ _PEAK_WEIGHTS)
    return X, as_generator(random_state).normal(signal, noise)


def make_gprn(
    n_samples: int = 200,
    *,
    n_features: int = 1,
    n_outputs: int = 3,
    n_nodes: int = 2,
    node_length_scale: float = 0.2,
    weight_length_scale: float = 1.0,
    nu: float = np.inf,
    node_noise: float = 0.1,
    noise: float = 0.1,
    random_state: Seed = None,
) -> tuple[Array, Array]:
    """Draw from a Gaussian process regression network: ``y = W(x) (f(x) + e) + z``.

    Nodes have variance 1 and weights ``1 / n_nodes``, so each output's signal has variance 1.
    The functions are sums of random Fourier features, so the cost is linear in rows and outputs.

    Parameters
    ----------
    n_samples : int, default=200
        Number of rows.
    n_features : int, default=1
        Number of inputs, each uniform on [0, 1].
    n_outputs : int, default=3
        Number of outputs.
    n_nodes : int, default=2
        Number of nodes ``f``.
    node_length_scale : float, default=0.2
        Length scale of the nodes.
    weight_length_scale : float, default=1.0
        Length scale of the weights' RBF kernel. Infinity makes the weights constant.
    nu : float, default=inf
        Matérn smoothness of the nodes. Infinity is the RBF kernel.
    node_noise : float, default=0.1
        Standard deviation of ``e``, which the weights pass on to the outputs.
    noise : float, default=0.1
        Standard deviation of ``z``. The same seed with both noises at zero gives the signal.
    random_state : int, RandomState, Generator or None, default=None
        Seed of the inputs, the functions and the noise.

    Returns
    -------
    X : ndarray of shape (n_samples, n_features)
        The inputs.
    Y : ndarray of shape (n_samples, n_outputs)
        The outputs.

    Examples
    --------
    >>> from skgprn.datasets import make_gprn
    >>> X, Y = make_gprn(50, n_features=2, n_outputs=4, random_state=0)
    >>> X.shape, Y.shape
    ((50, 2), (50, 4))
    """
    rng = as_generator(random_state)
    nodes = _draw_functions(rng, n_features, n_nodes, node_length_scale, nu)
    weights = _draw_functions(rng, n_features, n_outputs * n_nodes, weight_length_scale)
    X = rng.uniform(size=(n_samples, n_features))
    Y = rng.normal(0, noise, (n_samples, n_outputs))
    for rows in gen_batches(n_samples, _CHUNK_ROWS):
        W = weights(X[rows]).reshape(-1, n_outputs, n_nodes) / np.sqrt(n_nodes)
        Y[rows] += np.einsum("npq,nq->np", W, rng.normal(nodes(X[rows]), node_noise))
    return X, Y


def make_log_sum_exp(
    n_samples: int = 200,
    *,
    n_features: int = 1,
    n_components: int = 2,
    likelihood: str = "gaussian",
    length_scale: float = 0.4,
    baseline: float = 3.0,
    noise: float = 0.1,
    dispersion: float = 20.0,
    random_state: Seed = None,
) -> tuple[Array, Array]:
    """Draw from a log-sum-exp Gaussian process: a steady component and sporadic ones.

    The first component has mean `baseline` and amplitude 0.5. Component ``k = 1, 2, ...`` has
    mean ``baseline - 2``, amplitude 2, and a length scale ``1 + 3 k`` times shorter, so it
    shows only now and then. All have RBF kernels, through random Fourier features.

    Parameters
    ----------
    n_samples : int, default=200
        Number of rows.
    n_features : int, default=1
        Number of inputs, each uniform on [0, 1].
    n_components : int, default=2
        Number of latent functions.
    likelihood : {"gaussian", "poisson", "negative_binomial"}, default="gaussian"
        The log-sum-exp is the mean of a Gaussian ``y``, and the log of the mean of a count.
    length_scale : float, default=0.4
        Length scale of the first component.
    baseline : float, default=3.0
        Mean of the first component. The default gives counts of about 20.
    noise : float, default=0.1
        Standard deviation of the Gaussian likelihood. The same seed with zero gives the signal.
    dispersion : float, default=20.0
        Size of the negative binomial, whose variance is ``mean + mean**2 / dispersion``.
    random_state : int, RandomState, Generator or None, default=None
        Seed of the inputs, the functions and the noise.

    Returns
    -------
    X : ndarray of shape (n_samples, n_features)
        The inputs.
    y : ndarray of shape (n_samples,)
        The targets; integers for the count likelihoods.

    Examples
    --------
    >>> from skgprn.datasets import make_log_sum_exp
    >>> X, counts = make_log_sum_exp(50, likelihood="poisson", random_state=0)
    >>> X.shape, counts.dtype.kind
    ((50, 1), 'i')
    """
    rng = as_generator(random_state)
    observe = {
        "gaussian": lambda f: rng.normal(f, noise),
        "poisson": lambda f: rng.poisson(np.exp(f)),
        "negative_binomial": lambda f: rng.poisson(rng.gamma(dispersion, np.exp(f) / dispersion)),
    }
    if likelihood not in observe:
        raise ValueError(f"likelihood must be one of {list(observe)}, got {likelihood!r}.")
    components = [
        _draw_functions(rng, n_features, 1, length_scale / (1 + 3 * k)) for k in range(n_components)
    ]
    X = rng.uniform(size=(n_samples, n_features))
    standard = np.hstack([component(X) for component in components])
    latents = baseline + np.where(np.arange(n_components) == 0, 0.5 * standard, 2 * standard - 2)
    return X, observe[likelihood](logsumexp(latents, axis=1))


def fetch_jura(*, data_home: str | os.PathLike[str] | None = None) -> Bunch:
    """Fetch heavy metals in the topsoil of 359 sites in the Swiss Jura. Needs pandas.

    The survey is by Atteia, Dubois and Webster (1994), and the split by Goovaerts (1997).

    Parameters
    ----------
    data_home : str or path, default=None
        Folder that keeps the download. None means the environment variable ``SKGPRN_DATA``,
        or else scikit-learn's data home.

    Returns
    -------
    Bunch
        ``data`` (``Xloc`` and ``Yloc`` in km, ``Landuse``, ``Rock``), ``target`` (seven metals in
        mg/kg), ``frame`` (both), and ``validation``, a mask of the 100 sites usually held out.

    Examples
    --------
    >>> from skgprn.datasets import fetch_jura
    >>> list(fetch_jura().target)  # doctest: +SKIP
    ['Cd', 'Co', 'Cr', 'Cu', 'Ni', 'Pb', 'Zn']
    """
    import pandas as pd

    table = pd.DataFrame(arff.loadarff(_download(*_JURA, data_home))[0])
    data = table[["Xloc", "Yloc"]].copy()
    for name, labels in _JURA_LABELS.items():
        one_hot = table.filter(like=f"{name}=").to_numpy()
        data[name] = pd.Categorical.from_codes(one_hot.argmax(axis=1), labels)
    target = table[["Cd", "Co", "Cr", "Cu", "Ni", "Pb", "Zn"]]
    validation = np.arange(len(table)) >= _JURA_TRAINING_SITES
    return Bunch(data=data, target=target, frame=data.join(target), validation=validation)


def fetch_milan_mortality(*, data_home: str | os.PathLike[str] | None = None) -> Bunch:
    """Fetch daily deaths, weather and air pollution in Milan from 1980 to 1989. Needs pandas.

    The data are by Vigotti et al. (1996), as shipped with the R package SemiPar.

    Parameters
    ----------
    data_home : str or path, default=None
        Folder that keeps the download. None means the environment variable ``SKGPRN_DATA``,
        or else scikit-learn's data home.

    Returns
    -------
    Bunch
        ``data`` (``date``, ``day_of_week``, ``holiday``, ``mean_temp``, ``rel_humid``, ``SO2``,
        ``TSP``), ``target`` (``death``), and ``frame`` (both, with the respiratory deaths
        ``resp_mort``).

    Examples
    --------
    >>> from skgprn.datasets import fetch_milan_mortality
    >>> fetch_milan_mortality().target.shape  # doctest: +SKIP
    (3652,)
    """
    import pandas as pd

    frame = pd.read_csv(_download(*_MILAN, data_home), sep=r"\s+", dtype={"tot.mort": int})
    frame = frame.rename(columns=lambda name: name.replace("tot.mort", "death").replace(".", "_"))
    frame.insert(0, "date", pd.to_datetime(frame.pop("day_num") - 1, unit="D", origin="1980-01-01"))
    data = frame.drop(columns=["death", "resp_mort"])
    return Bunch(data=data, target=frame["death"], frame=frame)


def _download(url: str, sha256: str, data_home: str | os.PathLike[str] | None) -> Path:
    folder = get_data_home(data_home or os.environ.get("SKGPRN_DATA") or None)
    return fetch_file(url, folder=folder, sha256=sha256)


def _draw_functions(
    rng: np.random.Generator,
    n_features: int,
    n_functions: int,
    length_scale: float,
    nu: float = np.inf,
) -> Callable[[Array], Array]:
    """Draw unit-variance Matérn functions by random Fourier features (Rahimi and Recht, 2007).

    f(x) = Σ a cos(ω·x) + b sin(ω·x), with each ω from the kernel's spectrum and Gaussian a and b.
    """
    frequencies = rng.normal(size=(n_features, _N_FREQUENCIES)) / length_scale
    if np.isfinite(nu):  # a Matérn kernel's spectrum is Student's t with 2 nu degrees of freedom
        frequencies /= np.sqrt(rng.gamma(nu, 1 / nu, _N_FREQUENCIES))
    cosine, sine = rng.normal(0, _N_FREQUENCIES**-0.5, (2, _N_FREQUENCIES, n_functions))

    def evaluate(X: Array) -> Array:
        phases = (X[rows] @ frequencies for rows in gen_batches(len(X), _CHUNK_ROWS))
        return np.vstack([np.cos(phase) @ cosine + np.sin(phase) @ sine for phase in phases])

    return evaluate
