"""List a file's HDUs, and refuse absurd sizes. astropy is too slow for this, and believes what a header claims."""

import math
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from astropy.io import fits

from xstack.cube.fitsfile import Stream, damaged, open_stream
from xstack.errors import InputError

MOST_PIXELS, MOST_PLANES, MOST_HDUS, MOST_CARDS = 2**30, 100_000, 10_000, 2_000_000
_BLOCK, _MOST_HEADER_BLOCKS = 2880, 3000
_HARMLESS_BYTES, _MOST_PACKING = 2**28, 200  # Sky, with its noise, packs tenfold at best.
_CALIBRATED = re.compile("bias|zero|dark|flat", re.IGNORECASE)  # the only history that is kept
_VALUE = re.compile(r"[^=]*= +(?:'((?:[^']|'')*)'|([TF])|([-+]?\d+)|([-+]?(?:\d+\.?\d*|\.\d+)(?:E[-+]?\d+)?)) *(?:/|$)")
_PRINTABLE = bytes(code if 32 <= code < 127 else 32 if code < 32 else ord("?") for code in range(256))


@dataclass(eq=False)
class Hdu:
    number: int
    cards: dict[str, str]  # by keyword, unparsed

    def get(self, key: str, default: Any = None) -> Any:
        if key not in self.cards:
            return default
        if match := _VALUE.match(self.cards[key]):
            text, truth, whole, real = match.groups()
            return int(whole) if whole else float(real) if real else truth == "T" if truth else text.rstrip()
        with suppress(fits.VerifyError):
            if not isinstance(value := fits.Card.fromstring(self.cards[key]).value, fits.Undefined):
                return value
        return default

    def text(self, key: str) -> str:
        return str(self.get(key, "")).strip().upper()

    def axes(self, prefix: str = "NAXIS") -> tuple[int, ...]:
        count = self.get(prefix, 0)
        lengths = [self.get(f"{prefix}{axis}") for axis in range(count, 0, -1)] if count in range(1000) else [None]
        if not all(isinstance(length, int) and length >= 0 for length in lengths):
            raise damaged(f"HDU {self.number} has no valid {prefix} cards")
        return tuple(lengths)  # type: ignore[arg-type]

    @property
    def tiled(self) -> bool:
        return self.get("ZIMAGE") is True

    @property
    def is_table(self) -> bool:
        return "TABLE" in self.text("XTENSION") and not self.tiled

    @cached_property
    def shape(self) -> tuple[int, ...]:
        """An image's shape; empty for anything else."""
        shape = () if self.is_table else self.axes("ZNAXIS" if self.tiled else "NAXIS")
        return shape if all(shape) else ()

    @property
    def pixels(self) -> int:
        return math.prod(self.shape[-2:])

    @property
    def layers(self) -> int:
        return math.prod(self.shape[:-2])

    @cached_property
    def stored_bytes(self) -> int:
        values = math.prod(self.axes() or [0]) + abs(int(self.get("PCOUNT", 0)))
        return abs(int(self.get("BITPIX", 8))) // 8 * values * max(int(self.get("GCOUNT", 1)), 1)

    def header(self, *inherited: "Hdu") -> fits.Header:
        """Its cards, then those of other HDUs that it lacks, less any that do not parse."""
        cards = dict(self.cards)
        for other in inherited:
            cards.update({key: card for key, card in other.cards.items() if key not in cards})
        merged = Hdu(self.number, cards)
        readable = (
            card for key, card in cards.items() if key == "HISTORY" or _VALUE.match(card) or merged.get(key) is not None
        )
        return fits.Header.fromstring("".join(readable))


def _read_cards(file: Any, block: bytes) -> dict[str, str]:
    cards: dict[str, str] = {}
    key = ""
    for _ in range(_MOST_HEADER_BLOCKS):
        text = block.translate(_PRINTABLE).decode()
        for card in (text[start : start + 80] for start in range(0, len(text) - 79, 80)):
            if card[8] == "=" or (card.startswith("HIERARCH ") and "=" in card):
                key = card[: card.index("=")].removeprefix("HIERARCH ").strip().upper()
                if key in cards or key in ("", "COMMENT", "HISTORY"):
                    key = ""
                else:
                    cards[key] = card
            elif card.startswith("CONTINUE") and key and len(cards[key]) < _BLOCK:
                cards[key] += card
            elif card.startswith("HISTORY") and _CALIBRATED.search(card):
                key, cards["HISTORY"] = "", cards.get("HISTORY", "")[-_BLOCK:] + card
            elif card.startswith("END     "):
                return cards
            else:
                key = ""
        if not (block := file.read(_BLOCK)):
            raise damaged("a header has no end")
    raise InputError(f"has a header of over {_MOST_HEADER_BLOCKS * 36:,} cards.")


def _bomb(claimed: int, stored: int) -> InputError:
    return InputError(
        f"claims {claimed / 1e9:,.1f} GB packed into {stored / 1e6:.2f} MB, which no image of sky can be."
    )


def _require_sane(hdu: Hdu, end: int, stream: Stream) -> None:
    if hdu.pixels > MOST_PIXELS:
        raise InputError(f"claims {' x '.join(map(str, hdu.shape[::-1]))} pixels; the limit is {MOST_PIXELS:,}.")
    if hdu.layers > MOST_PLANES:
        raise InputError(f"claims {hdu.layers:,} planes; the limit is {MOST_PLANES:,}. Split it.")
    large = hdu.stored_bytes > _HARMLESS_BYTES or end > 16 * _HARMLESS_BYTES  # A mosaic's masks do pack well.
    if stream.packed and large and end > _MOST_PACKING * stream.size:
        raise _bomb(end, stream.size)
    reached = stream.file.seek(end) if stream.packed else stream.size
    if reached < end:
        raise damaged(f"its headers claim {end:,} bytes, and it has {reached:,}")
    if hdu.tiled and hdu.shape:
        tile = [hdu.get(f"ZTILE{axis}", hdu.shape[-1] if axis == 1 else 1) for axis in range(len(hdu.shape), 0, -1)]
        if math.prod(-(-length // step) for length, step in zip(hdu.shape, tile, strict=True)) != hdu.get("NAXIS2"):
            raise damaged(f"HDU {hdu.number} claims more or fewer tiles than it has")
        if math.prod(map(min, tile, hdu.shape)) > max(hdu.pixels, _HARMLESS_BYTES // 4):
            raise InputError("is compressed in tiles that span too many planes. Unpack it with funpack.")


def require_sky(hdu: Hdu) -> None:
    """Refuse a large tile-compressed image that is all but empty. A mask may be, but is no larger than its image."""
    if hdu.pixels * 4 > max(_HARMLESS_BYTES, _MOST_PACKING * hdu.stored_bytes / hdu.layers):
        raise _bomb(hdu.pixels * hdu.layers * 4, hdu.stored_bytes)


def list_hdus(path: str) -> list[Hdu]:
    hdus: list[Hdu] = []
    with open_stream(path) as stream:
        file, cards = stream.file, 0
        while (block := file.read(_BLOCK)).startswith(b"XTENSION" if hdus else b"SIMPLE"):
            hdus.append(hdu := Hdu(len(hdus), _read_cards(file, block)))
            if len(hdus) > MOST_HDUS or (cards := cards + len(hdu.cards)) > MOST_CARDS:
                raise InputError(f"has over {MOST_HDUS:,} HDUs or {MOST_CARDS:,} cards. Split it.")
            end = file.tell() + hdu.stored_bytes
            _require_sane(hdu, end, stream)
            file.seek(end + -end % _BLOCK)
        if not hdus:
            raise damaged("it does not begin with SIMPLE")
        if block and len(file.read(_MOST_HEADER_BLOCKS * _BLOCK)) == _MOST_HEADER_BLOCKS * _BLOCK:
            raise damaged("it is far longer than its headers say")  # astropy would read it all in search of an END.
    return hdus
