"""A data set's listing, its stored form, and what the listers of all formats share."""
