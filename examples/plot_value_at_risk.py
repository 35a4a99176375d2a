"""
Tomorrow's covariance of returns
================================

Markets have calm and stormy spells. A network with Student-t noise learns how long a storm lasts,
and ``partial_fit`` lets it follow each day's returns without being fitted again.
"""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from scipy.stats import multivariate_normal, norm

from skgprn import GPRNRegressor

rng = np.random.default_rng(0)
n_days, first = 650, 450

# Three simulated indices follow one market, whose log variance wanders and reverts.
log_variance = np.zeros(n_days)
for day in range(1, n_days):
    log_variance[day] = 0.98 * log_variance[day - 1] + rng.normal(0, 0.18)
scale = np.exp(log_variance / 2) * np.sqrt(6 / rng.chisquare(8, n_days))
shocks = rng.normal(size=(n_days, 1)) * [1.0, 0.8, 0.6] + rng.normal(0, 0.5, (n_days, 3))
returns = pd.DataFrame(scale[:, None] * shocks, columns=["banks", "industry", "utilities"])
X = pd.DataFrame({"trading day": np.arange(n_days)})

model = GPRNRegressor(likelihood="student_t").fit(X[:first], returns[:first])
print(model.volatility_kernel_)

# %%
# One day ahead
# -------------
# Each morning we predict the day, and each evening we add it. The value at risk is the loss that an
# equal portfolio exceeds on one day in twenty. Joint draws give it the heavy tails.
holdings, rows = np.full(3, 1 / 3), []
weighted = returns[:first].ewm(alpha=0.03).cov().to_numpy()[-3:]
for day in range(first, n_days):
    today, seen = X[day : day + 1], returns[day : day + 1]
    draws = holdings @ model.sample_y(today, 4000, random_state=day)[0]
    rows.append({
        "covariance": model.output_covariance(today)[0, 0, 1],
        "true covariance": 0.8 * np.exp(log_variance[day]),
        "weighted covariance": weighted[0, 1],
        "value at risk": -np.quantile(draws, 0.05),
        "weighted value at risk": norm.ppf(0.95) * np.sqrt(holdings @ weighted @ holdings),
        "loss": -holdings @ seen.iloc[0],
        "log density": model.log_density(today, seen)[0],
        "weighted log density": multivariate_normal(cov=weighted).logpdf(seen.iloc[0]),
    })  # fmt: skip
    model.partial_fit(today, seen)
    weighted = 0.97 * weighted + 0.03 * np.outer(seen, seen)
days = pd.DataFrame(rows, index=X["trading day"][first:])

_, (top, bottom) = plt.subplots(2, sharex=True, figsize=(8, 5), layout="constrained")
top.plot(days["true covariance"], "k--", lw=1, label="true")
top.plot(days["weighted covariance"], "0.6", label="exponentially weighted")
top.plot(days["covariance"], label="network")
top.set(ylabel="covariance of\nbanks and industry")
top.legend(frameon=False)
bottom.plot(days["loss"], ".", color="0.6", label="loss")
bottom.plot(days["loss"][days["loss"] > days["value at risk"]], ".", color="C3", label="exceeded")
bottom.plot(days["value at risk"], label="value at risk")
bottom.set(xlabel="trading day", ylabel="portfolio's loss, %")
bottom.legend(frameon=False, ncols=3)

# %%
# Beside an exponentially weighted covariance
# -------------------------------------------
# A higher log density is better, and the value at risk should be exceeded on 5% of the days.
for name, prefix in ("Network", ""), ("Exponentially weighted", "weighted "):
    exceeded = (days["loss"] > days[prefix + "value at risk"]).mean()
    print(f"{name}: log density {days[prefix + 'log density'].mean():.2f}, {exceeded=:.1%}")
plt.show()
