"""A lister for each form in which a data set can lie."""
