"""The imputer and its EM."""

from skgprn._impute._imputer import GaussianImputer

__all__ = ["GaussianImputer"]
