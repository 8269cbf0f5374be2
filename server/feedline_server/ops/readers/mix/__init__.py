"""readers.mix, which gives each row to one of several readers."""
