"""decoders.audio, and the file formats that it reads."""
