"""FITS in, registration, PSFs, and the cube in Zarr."""
