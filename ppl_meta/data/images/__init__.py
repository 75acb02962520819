"""Decoding of image files and Pillow images to square arrays."""
