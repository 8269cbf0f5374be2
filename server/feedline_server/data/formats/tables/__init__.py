"""Tables in CSV, JSON Lines, Parquet and Arrow: a column of paths or of bytes, and columns of labels and text."""
