"""A cell's value as a sheet shows it. Where that is rounded, the whole value follows."""

from __future__ import annotations

import datetime
import functools
import re
from decimal import ROUND_HALF_UP, Decimal
from typing import NamedTuple

_TOKEN = re.compile(
    r'"(?P<quoted>[^"]*)"|\\(?P<escaped>.)|\[\$(?P<currency>[^\]-]*)[^\]]*\]|\[[^\]]*\]|[_*].|(?P<plain>.)'
)
_DIGITS = re.compile(r"(?P<whole>[#?,0]*)(?:\.(?P<fraction>[#?0]*))?")


class _Style(NamedTuple):
    before: str
    after: str
    is_percent: bool
    has_commas: bool
    least_digits: int
    decimals: int


def shown(value: object, number_format: str) -> str:
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        return _number(value, number_format)
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    if isinstance(value, datetime.timedelta):
        minutes, seconds = divmod(round(abs(value.total_seconds())), 60)
        return f"{'-' * (value.days < 0)}{minutes // 60}:{minutes % 60:02}:{seconds:02}"
    return "" if value is None else str(value)


def _number(value: float, number_format: str) -> str:
    """A sheet keeps 15 digits."""
    plain = str(value) if isinstance(value, int) else f"{value:.15g}"
    style = _style_of(number_format)
    if style is None or not abs(value) < 1e15:
        return plain
    exact = abs(Decimal(plain)).scaleb(2 * style.is_percent)
    rounded = exact.quantize(Decimal(1).scaleb(-min(style.decimals, 10)), ROUND_HALF_UP)
    whole, point, fraction = f"{rounded:{',' * style.has_commas}f}".partition(".")
    text = f"{'-' * (value < 0)}{style.before}{whole.zfill(style.least_digits)}{point}{fraction}{style.after}".strip()
    return text if rounded == exact else f"{text} ({plain})"


@functools.lru_cache(256)
def _style_of(number_format: str) -> _Style | None:
    """For digits between some text. Any other format, such as a fraction's, gives the plain value."""
    before, digits, after = "", "", ""
    is_percent = False
    for token in _TOKEN.finditer(number_format):
        plain = token["plain"] or ""
        if plain == ";":
            break
        if plain and plain in "#?0.,":
            if after:
                return None
            digits += plain
        elif digits:
            after += "".join(filter(None, token.groups()))
        else:
            before += "".join(filter(None, token.groups()))
        is_percent |= plain == "%"
    parts = _DIGITS.fullmatch(digits)
    if not (digits and parts) or digits.endswith(","):
        return None
    return _Style(before, after, is_percent, "," in digits, parts["whole"].count("0"), len(parts["fraction"] or ""))
