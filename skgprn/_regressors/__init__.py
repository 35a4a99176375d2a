"""The scikit-learn regressors: validate, call inference, answer."""
