"""Overscan, and the part of a raw image that holds sky."""

from astropy.io.fits import Header


def amplifiers(header: Header, shape: tuple[int, int]) -> list[list[list[int]]]:
    return []


def applied(header: Header) -> list[str]:
    return []
