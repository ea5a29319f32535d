"""A pattern for each of JSON Schema's string formats. It allows only valid strings, but may leave out a rare form."""

_LEAP_YEAR = r"(\d\d(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00)"
_DAY = r"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = rf"(([1-9]\d{{3}}|0[1-9]\d\d|00[1-9]\d|000[1-9])-{_DAY}|{_LEAP_YEAR}-02-29)"
_HOUR = r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_HOUR}:[0-5]\d(\.\d+)?(Z|[+-]{_HOUR})"
_HOURS = r"T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S)"
_LABEL = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_HOST = rf"{_LABEL}(\.{_LABEL})*"
_WORD = r"[\w!#$%&'*+/=?^`{|}~-]+"
_BYTE = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_HEX = "[0-9a-fA-F]"
_IPV4 = rf"{_BYTE}(\.{_BYTE}){{3}}"
_GROUP = f"{_HEX}{{1,4}}"
_IN_URI = rf"([\w.~!$&'()*+,;=-]|%{_HEX}{{2}})"
_SEGMENT = f"({_IN_URI}|[:@])"
_QUERY = f"({_IN_URI}|[:@/?])*"


def _groups(limit: int) -> str:
    """Return a pattern for up to this many groups of an IPv6 address."""
    return f"({_GROUP}(:{_GROUP}){{0,{limit - 1}}})?" if limit else ""


def _uuid(version: str, variant: str) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


_IPV6 = "|".join([f"({_GROUP}:){{7}}{_GROUP}", *(f"{_groups(before)}::{_groups(7 - before)}" for before in range(8))])
_AUTHORITY = rf"(({_IN_URI}|:)*@)?({_IN_URI}*|\[({_IPV6})\])(:\d*)?"
_PATH = f"(//{_AUTHORITY}(/{_SEGMENT}*)*|/?({_SEGMENT}+(/{_SEGMENT}*)*)?)"

PATTERNS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": rf"P((\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D)({_HOURS})?|{_HOURS}|\d+W)",
    "email": rf"{_WORD}(\.{_WORD})*@{_HOST}",
    "hostname": _HOST,
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "uri": rf"[a-zA-Z][a-zA-Z0-9+.-]*:{_PATH}(\?{_QUERY})?(#{_QUERY})?",
    "uuid": _uuid(_HEX, _HEX),
    **{f"uuid{version}": _uuid(str(version), "[89abAB]") for version in range(1, 9)},  # pydantic's
}
# These formats are pydantic's too. Every string is valid in them.
ANY_STRING = ("binary", "path", "file-path", "directory-path", "password")
