"""JPEG headers, and what the CPU's and the GPU's decoders share."""
