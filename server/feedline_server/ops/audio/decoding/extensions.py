"""The file name extensions of the formats that `decoders.audio` reads.

Those that other kinds of file share, such as raw, mat, htk, iff and sf, are left out.
"""

EXTENSIONS = (
    *("wav", "wave", "bwf", "rf64", "w64", "flac", "ogg", "oga", "opus", "mp3", "mp2"),
    *("aif", "aifc", "aiff", "caf", "au", "snd", "nist", "sph", "ircam", "voc", "8svx"),
)
