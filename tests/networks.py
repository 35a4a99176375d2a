"""A dense oracle for networks with constant weights."""

import numpy as np

from skgprn.kernels import Constant, White

GAUSSIAN = {"weight_kernel": Constant(), "likelihood": "gaussian", "warp": None}
PUBLISHED = GAUSSIAN | {"private_kernel": None}


def with_known_weights(model):
    """Keep only the most probable network of a fit, and drop its weights' uncertainty."""
    ((outputs, predictor),) = model._groups
    predictor.most_probable.model.weight_covariance = None
    model._groups[0] = outputs, predictor.most_probable
    return model


def signal(kernel, X):
    return sum((part(X) for part in kernel._addends() if not isinstance(part, White)), 0 * X @ X.T)


class Coregionalisation:
    """The linear model of coregionalisation, as one dense Gaussian over all cells."""

    def __init__(self, model, X, Y, Y_err):
        self.W, self.model, self.X, self.Y = model.predict_weights(X[:1])[0], model, X, Y
        self.known_variance = Y_err.ravel() ** 2

    def covariance(self, X, noise=True):
        grams = [kernel(X) if noise else signal(kernel, X) for kernel in self.model.node_kernels_]
        total = sum(np.kron(K, np.outer(w, w)) for K, w in zip(grams, self.W.T, strict=True))
        for kernel, own in zip(self.model.private_kernels_, np.eye(len(self.W)), strict=True):
            total += np.kron(signal(kernel, X), np.diag(own)) if kernel else 0
        return total + noise * np.diag(np.tile(self.model.noise_std_**2, len(X)))

    def joint(self, X_new, given):
        """Return the cells, the mask of known ones, and their prior, training rows first."""
        cells = np.concatenate([self.Y.ravel(), given.ravel()])
        covariance = self.covariance(np.vstack([self.X, X_new]))
        covariance += np.diag(np.append(self.known_variance, np.zeros(given.size)))
        return cells, ~np.isnan(cells), np.resize(self.model.mean_, len(cells)), covariance

    def conditional(self, X_new, given):
        cells, seen, mean, covariance = self.joint(X_new, given)
        gain = np.linalg.solve(covariance[np.ix_(seen, seen)], covariance[seen]).T
        return mean + gain @ (cells - mean)[seen], covariance - gain @ covariance[seen]
