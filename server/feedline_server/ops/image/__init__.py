"""Geometric and normalising operators on images, videos and volumes.

None of them has a kernel of its own. Each edits a Mapping, which says where every output pixel comes
from, and one kernel carries out a Mapping. So a chain of them costs the same single pass as one.
"""
