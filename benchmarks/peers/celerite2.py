"""celerite2, the linear-time GP for one input."""

import celerite2


def evidence(times, y, amplitude, length_scale, noise):
    """Return a call that factors a Matérn-3/2 model and evaluates its evidence."""
    model = celerite2.GaussianProcess(
        celerite2.terms.Matern32Term(sigma=amplitude, rho=length_scale)
    )

    def evaluate():
        model.compute(times, yerr=noise, check_sorted=False)
        return model.log_likelihood(y)

    return evaluate
