"""cat and stack. To the kernels a sample is rows of bytes, each made of one piece from every input."""
