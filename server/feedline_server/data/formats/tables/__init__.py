"""CSV and Parquet tables: a column of paths or of bytes, and columns of labels."""
