"""
A measurement, a count, a rating and a flag
===========================================

Four outputs of different kinds share one hidden cause. The network reads each one's kind from its
values, and uses whichever are known to predict the others.
"""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

from skgprn import GPRNRegressor

rng = np.random.default_rng(0)
X = pd.DataFrame({"age": rng.uniform(20, 80, 300)})
frailty = (X["age"] - 50) / 25 + rng.normal(size=300)
Y = pd.DataFrame(
    {
        "pressure": rng.normal(125 + 10 * frailty, 5),
        "visits": rng.poisson(np.exp(0.8 + 0.6 * frailty)),
        "health": np.round(rng.normal(3 - frailty, 0.5)).clip(1, 5),
        "admitted": rng.normal(frailty, 0.6) > 1.2,
    },
    dtype=float,
).mask(rng.random((300, 4)) < 0.2)

model = GPRNRegressor().fit(X, Y)
print(model.summary())

# %%
# What one reading tells
# ----------------------
# For a patient of 50 whose blood pressure alone is known, the quantiles of the visits and of the
# rating are whole numbers, and the mean of the flag is a probability.
pressure = np.linspace(100, 155, 100)
new = pd.DataFrame({"age": np.full(100, 50.0)})
given = pd.DataFrame({"pressure": pressure}).reindex(columns=Y.columns)
means = model.predict(new, given=given)
bands = model.predict_quantiles(new, [0.1, 0.9], given=given)

_, axes = plt.subplots(1, 3, figsize=(9, 3), layout="constrained")
for j, ax in enumerate(axes, start=1):
    ax.fill_between(pressure, *bands[:, j].T, alpha=0.25, step="mid", label="80% interval")
    ax.plot(pressure, means[:, j], label="mean")
    ax.set(xlabel="pressure", ylabel=Y.columns[j])
axes[0].legend()
plt.show()
