"""A window of a baseline JPEG on the CPU, to the pixels that libjpeg-turbo gives for the whole picture.

On a first visit, blocks outside the window are stepped over, to the end of the file: damage often shows only there.
The verdicts are those of the GPU's kernels. It gives up on anything irregular, and the libraries then have the last
word.

The bytes are untrusted and the loops unchecked, so each function says what bounds it. Under NUMBA_BOUNDSCHECK=1 every
access is checked, which is how the tests fuzz them. Section numbers are those of ITU-T T.81.
"""
