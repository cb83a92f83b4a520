"""The regression set: the defaults on many plants, against stored figures."""
