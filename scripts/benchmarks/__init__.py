"""Each measurement is a function of a scratch folder that yields rows of the results table."""
