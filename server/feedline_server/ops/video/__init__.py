"""Decoding video. The readers are in ops/readers/video, and the files' formats in data/formats/video."""
