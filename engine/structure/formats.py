"""String formats: what a grammar may write for each, and the check of what it wrote."""

from ..extras import require
from .patterns import string_fits

# llguidance's own calendar has a year 0, a 29 February in every year and a 60th second, none of which parse.
_YEAR = "(000[1-9]|00[1-9][0-9]|0[1-9][0-9]{2}|[1-9][0-9]{3})"
_MULTIPLE_OF_FOUR = "(0[48]|[2468][048]|[13579][26])"
_MONTH_AND_DAY = "((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_LEAP_YEAR = f"([0-9]{{2}}{_MULTIPLE_OF_FOUR}|{_MULTIPLE_OF_FOUR}00)"
DATE = f"({_YEAR}-{_MONTH_AND_DAY}|{_LEAP_YEAR}-02-29)"
LOCAL_TIME = r"([01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9](\.[0-9]{1,9})?"
_TIME = f"{LOCAL_TIME}(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])"

_COUNT = "[0-9]{1,6}"  # short enough for Python's timedelta
_DAYS = f"({_COUNT}Y({_COUNT}M({_COUNT}D)?)?|{_COUNT}M({_COUNT}D)?|{_COUNT}D)"
_HOURS = f"T({_COUNT}H({_COUNT}M({_COUNT}S)?)?|{_COUNT}M({_COUNT}S)?|{_COUNT}S)"
_DURATION = f"P({_DAYS}({_HOURS})?|{_HOURS}|{_COUNT}W)"

_LABEL = "[a-zA-Z0-9]+(-[a-zA-Z0-9]+)*"
HOST = rf"({_LABEL}\.)*[a-zA-Z][a-zA-Z0-9]*(-[a-zA-Z0-9]+)*"
PORT = "(:[0-9]{1,4})?"
_ATOM = "[a-zA-Z0-9!#$%&'*+/=?^_`{|}~-]+"
_EMAIL = rf"{_ATOM}(\.{_ATOM})*@({_LABEL}\.)+[a-zA-Z]{{2,24}}"
_URL_TEXT = "([a-zA-Z0-9._~!$&'()*+,;=:@/?-]|%[0-9a-fA-F]{2})*"
URL_TAIL = f"([/?]{_URL_TEXT})?(#{_URL_TEXT})?"
_ABSOLUTE_URL = f"[a-z][a-z0-9+.-]*://{HOST}{PORT}{URL_TAIL}"
_RELATIVE_URL = f"(/?[a-zA-Z0-9._~-]+{URL_TAIL})|/?(#{_URL_TEXT})?"
_REFERENCE = f"({_ABSOLUTE_URL}|{_RELATIVE_URL})"
_HEX = "[0-9a-fA-F]"
_POINTER = "(/([^/~]|~[01])*)*"


def _whole(regex: str) -> dict[str, str]:
    """Make the keywords that demand a match of the whole string."""
    return {"pattern": f"^({regex})$"}


def _uuid(version: int) -> dict[str, str]:
    return _whole(f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-[89abAB]{_HEX}{{3}}-{_HEX}{{12}}")


FORMATS = {
    "date": _whole(DATE),
    "time": _whole(_TIME),
    "date-time": _whole(f"{DATE}T{_TIME}"),
    "duration": _whole(_DURATION),
    **dict.fromkeys(("email", "idn-email"), _whole(_EMAIL)),
    **{name: {"format": name} for name in ("hostname", "ipv4", "ipv6", "uuid", "uri")},
    "idn-hostname": _whole(HOST),
    "iri": {"format": "uri"},
    **dict.fromkeys(("uri-reference", "iri-reference"), _whole(_REFERENCE)),
    "json-pointer": _whole(_POINTER),
    "relative-json-pointer": _whole(f"(0|[1-9][0-9]*)(#|{_POINTER})"),
    **{f"uuid{version}": _uuid(version) for version in range(1, 9)},
}
"""This maps each format to the keywords that stand for it in a grammar. Any other format is only a note."""

PLAIN_VALUES = (
    *("a@b.co", "http://a.co", "2000-01-01", "00:00:00Z", "2000-01-01T00:00:00Z", "2000-01-01T00:00:00", "P0D"),
    *("0.0.0.0", "::", "00000000-0000-0000-0000-000000000000"),
    *(f"00000000-0000-{version}000-8000-000000000000" for version in range(1, 9)),
    *("someone@example.com", "https://example.com"),  # for a string that must be longer
)
"""When the tokens run out, these or their endings finish a string of each format for which one letter will not do."""

_CHECKED_BY_GRAMMAR = ("time", "date-time", "duration", "hostname", "uri")  # jsonschema needs more packages for these


def conforms(text: str, name: str) -> bool:
    """Whether the text is in the format of that name. Any text is in an unknown format."""
    checker = require("jsonschema", "structured").Draft202012Validator.FORMAT_CHECKER
    if name in _CHECKED_BY_GRAMMAR and name not in checker.checkers:
        return string_fits(FORMATS[name], text)
    return checker.conforms(text, name)
