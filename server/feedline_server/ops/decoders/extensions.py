"""The endings of the files that `decoders.image` reads. The decoder itself tells a format by the file's content."""

EXTENSIONS = (
    *("jpg", "jpeg", "jpe", "jfif", "jif", "pjpeg", "pjp", "mpo"),
    *("png", "apng"),
    *("bmp",),
    *("tif", "tiff", "btf", "tf8"),
    *("pnm", "pbm", "pgm", "ppm", "pfm"),
    *("jp2", "j2k", "j2c", "jpc", "jpf", "jpx"),
    *("webp", "gif", "avif"),
)
