"""scikit-learn estimators for what an ordinary Gaussian process cannot model."""
