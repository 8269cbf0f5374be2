"""jpeg_compression_distortion: the lossy steps of libjpeg's encoder, and then those of the decoder.

The steps between them lose nothing, so no file is written. All arithmetic is libjpeg's, and so are the bytes.
"""
