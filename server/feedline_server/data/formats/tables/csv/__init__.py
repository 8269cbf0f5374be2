"""CSV and TSV, whose cells are text until a column shows otherwise."""
