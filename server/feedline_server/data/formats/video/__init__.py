"""Video files. `scan` makes a file's `index` once, and `clips` decodes any frames from the few bytes that they need."""
