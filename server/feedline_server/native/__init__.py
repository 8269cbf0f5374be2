"""What native CPU loops are written with, and how they are compiled and cached."""
