"""
Draws from the priors
=====================

A kernel says which functions a model expects before it has seen any data.
"""

# %%
# Each kernel
# -----------
# Calling a kernel gives its Gram matrix, which is the covariance of a draw.
import matplotlib.pyplot as plt
import numpy as np

from skgprn import kernels

rng = np.random.default_rng(0)
t = np.linspace(-5, 5, 400)[:, None]


def draw(kernel, X, count=3):
    return rng.multivariate_normal(np.zeros(len(X)), kernel(X), count, method="eigh").T


numeric = [
    kernels.RBF(1.0),
    kernels.Matern(1.0, nu=1.5),
    kernels.OrnsteinUhlenbeck(1.0),
    kernels.RationalQuadratic(1.0, alpha=0.3),
    kernels.Periodic(1.0, period=3.0),
    kernels.Linear(),
    kernels.Constant(),
    kernels.White(),
    kernels.RBF(3.0) + kernels.RBF(0.2, amplitude=0.2),
    kernels.RBF(3.0) * kernels.Periodic(1.0, period=1.0),
]
_, axes = plt.subplots(5, 2, figsize=(9, 9), sharex=True, layout="constrained")
for ax, kernel in zip(axes.flat, numeric, strict=True):
    ax.plot(t, draw(kernel, t), lw=1)
    ax.set_title(repr(kernel), fontsize="small")

# %%
# Labels and sequences
# --------------------
# ``Categorical`` gives unrelated values to different labels. ``Spectrum`` gives similar values to
# sequences that share substrings, as the first three and the last three here do.
sequences = ["ACGTACGTAC", "ACGTACGTAA", "TCGTACGTAC", "GGCCTTGGCC", "GGCCTTGGCA", "AGCCTTGGCC"]
_, axes = plt.subplots(1, 2, figsize=(9, 3.5), layout="constrained")
for ax, kernel in zip(axes, [kernels.Categorical(), kernels.Spectrum()], strict=True):
    ax.plot(sequences, draw(kernel, [[sequence] for sequence in sequences]), "o:")
    ax.set_title(repr(kernel))
    ax.tick_params(axis="x", rotation=45)

# %%
# The log-sum-exp prior
# ---------------------
# The soft maximum of a smooth GP and a rough one is smooth in some places and rough in others,
# which no single GP with a stationary kernel can be. These are the covariances of Neal (2005).
smooth = kernels.RBF(np.sqrt(1 / 0.08), amplitude=10.0)
rough = smooth + kernels.RBF(np.sqrt(1 / 50), amplitude=1.0)
t = np.linspace(-10, 10, 600)[:, None]

_, axes = plt.subplots(2, 2, figsize=(9, 5), sharex=True, layout="constrained")
for ax, a, b in zip(axes.flat, draw(smooth, t, 4).T, draw(rough, t, 4).T, strict=True):
    ax.plot(t, a, lw=1, alpha=0.6, label="A")
    ax.plot(t, b, lw=1, alpha=0.6, label="B")
    ax.plot(t, np.logaddexp(a, b), color="black", label="log(exp A + exp B)")
axes[0, 0].legend()
plt.show()
