"""Baseline JPEG on the GPU, to the pixels of libjpeg-turbo's accurate transform and upsampling."""
