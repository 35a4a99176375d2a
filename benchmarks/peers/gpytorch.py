"""GPyTorch: the linear model of coregionalisation, SGPR and SVGP."""

import gpytorch
import numpy as np
import torch
from gpytorch import kernels

N_INDUCING = 500


class _Exact(gpytorch.models.ExactGP):
    def __init__(self, inputs, y, likelihood, covariance):
        super().__init__(inputs, y, likelihood)
        self.covariance = covariance

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(x.new_zeros(len(x)), self.covariance(x))


class _Variational(gpytorch.models.ApproximateGP):
    def __init__(self, inducing, covariance):
        posterior = gpytorch.variational.CholeskyVariationalDistribution(len(inducing))
        super().__init__(gpytorch.variational.VariationalStrategy(self, inducing, posterior))
        self.covariance = covariance

    forward = _Exact.forward


def _train(objective, model, batches, learning_rate):
    optimiser = torch.optim.Adam(objective.parameters(), lr=learning_rate)
    for x, y in batches:
        optimiser.zero_grad()
        (-objective(model(x), y)).backward()
        optimiser.step()
    model.eval()


def _fit_exact(x, y, likelihood, covariance, n_steps):
    model = _Exact(x, y, likelihood, covariance).to(x.dtype)
    _train(gpytorch.ExactMarginalLogLikelihood(likelihood, model), model, [(x, y)] * n_steps, 0.1)
    return model


def _mean(model, x):
    with torch.no_grad(), gpytorch.settings.skip_posterior_variances():
        return model(x).mean.numpy()


def lmc_fill_last_output(X, Y, rows):
    """Predict the median of Y's last column at `rows`: two terms on the logs, 100 Adam steps."""
    torch.manual_seed(0)
    logs, (d, p) = np.log(Y), (X.shape[1], Y.shape[1])
    centre, spread = np.nanmean(logs, axis=0), np.nanstd(logs, axis=0)
    sites, outputs = np.nonzero(~np.isnan(Y))
    terms = [
        kernels.RBFKernel(ard_num_dims=d, active_dims=range(d))
        * kernels.IndexKernel(p, rank=1, active_dims=[d])
        for _ in range(2)
    ]
    x = torch.tensor(np.column_stack([X[sites], outputs]))
    y = torch.tensor(((logs - centre) / spread)[sites, outputs])
    query = torch.tensor(np.column_stack([X[rows], np.full(rows.sum(), p - 1)]))
    likelihood = gpytorch.likelihoods.GaussianLikelihood()
    with gpytorch.settings.max_cholesky_size(len(y)):  # exact, where the default is stochastic
        model = _fit_exact(x, y, likelihood, terms[0] + terms[1], 100)
        return np.exp(centre[-1] + spread[-1] * _mean(model, query))


def lmc(X, Y):
    """Fill Y's gaps: two Matérn terms and noise, each with a full covariance; 100 Adam steps."""
    torch.manual_seed(0)
    (n, d), p = X.shape, Y.shape[1]
    centre, spread = np.nanmean(Y, axis=0), np.nanstd(Y, axis=0)
    inputs = np.column_stack([(X - X.mean(axis=0)) / X.std(axis=0), np.arange(n)])
    cells = torch.tensor(np.column_stack([inputs.repeat(p, axis=0), np.tile(np.arange(p), n)]))
    terms = [kernels.MaternKernel(1.5, ard_num_dims=d, active_dims=range(d)) for _ in range(2)]
    same_row = kernels.RBFKernel(active_dims=[d])
    terms[1].lengthscale, same_row.lengthscale = 0.1, 0.05
    same_row.raw_lengthscale.requires_grad_(False)
    mixed = [
        term * kernels.IndexKernel(p, rank=p, active_dims=[d + 1]) for term in [*terms, same_row]
    ]
    y, seen = torch.tensor(((Y - centre) / spread).ravel()), ~np.isnan(Y.ravel())
    likelihood = gpytorch.likelihoods.GaussianLikelihood()
    with gpytorch.settings.max_cholesky_size(len(y)):
        model = _fit_exact(cells[seen], y[seen], likelihood, kernels.AdditiveKernel(*mixed), 100)
        return centre + spread * _mean(model, cells).reshape(n, p)


def _sparse_problem(X, y, X_test):
    torch.manual_seed(0)
    arrays = [(X - X.mean(0)) / X.std(0), (y - y.mean()) / y.std(), (X_test - X.mean(0)) / X.std(0)]
    covariance = kernels.ScaleKernel(kernels.RBFKernel(ard_num_dims=X.shape[1]))
    covariance.base_kernel.lengthscale = X.shape[1] ** 0.5
    return *map(torch.tensor, arrays), covariance, gpytorch.likelihoods.GaussianLikelihood()


def sgpr(X, y, X_test):
    """Titsias's collapsed bound, 50 full-batch Adam steps."""
    x, target, query, covariance, likelihood = _sparse_problem(X, y, X_test)
    sparse = kernels.InducingPointKernel(covariance, x[:N_INDUCING].clone(), likelihood)
    return y.mean() + y.std() * _mean(_fit_exact(x, target, likelihood, sparse, 50), query)


def svgp(X, y, X_test):
    """Hensman's stochastic bound, 20 epochs in batches of about 1,000."""
    x, target, query, covariance, likelihood = _sparse_problem(X, y, X_test)
    model = _Variational(x[:N_INDUCING].clone(), covariance)
    objective = gpytorch.mlls.VariationalELBO(likelihood, model, len(y)).double()
    batches = (rows for _ in range(20) for rows in torch.randperm(len(y)).split(1024))
    _train(objective, model, ((x[rows], target[rows]) for rows in batches), 0.02)
    return y.mean() + y.std() * _mean(model, query)
