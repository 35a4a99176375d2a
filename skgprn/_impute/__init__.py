"""The imputer: a conditional Gaussian, on standardised numbers and the contrasts of labels.

`layout` reads a table as floats with NaN. The `model` that `training` fits turns those into latent
rows and fills them, and `frames` writes the fills into the table. The modules share these terms:

latent row  the standardised numbers that vary, the contrasts of each label, and then the context
context     the columns that random effects and a series add to a row, from the other rows
candidate   one of the mixtures whose answers the model averages
bulk        a column's values without those that a wide gap cuts off
pile        a floor or a ceiling that many values of a column equal
"""

from skgprn._impute.imputer import GaussianImputer

__all__ = ["GaussianImputer"]
