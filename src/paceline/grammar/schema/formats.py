"""Formats as regexes of the whole string. Any other format is an annotation."""

_FOURTH = "(0[48]|[2468][048]|[13579][26])"  # multiples of 4, but 00
_YEAR = "([0-9]{3}[1-9]|[0-9]{2}[1-9]0|[0-9][1-9]00|[1-9]000)"
_DAY = "((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = f"({_YEAR}-{_DAY}|([0-9][0-9]{_FOURTH}|{_FOURTH}00)-02-29)"
_MINUTE = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_MINUTE}:[0-5][0-9](\.[0-9]{{1,9}})?(Z|[+-]{_MINUTE})"
_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_IPV4 = rf"({_OCTET}\.){{3}}{_OCTET}"
_GROUP = "[0-9a-fA-F]{1,4}"
_IPV6 = "({})".format(
    "|".join(
        [f"({_GROUP}:){{7}}{_GROUP}", f"::({_GROUP}(:{_GROUP}){{0,6}})?", f"({_GROUP}:){{7}}:"]
        + [f"({_GROUP}:){{{n}}}(:|(:{_GROUP}){{1,{7 - n}}})" for n in range(1, 7)]
    )
)
_COUNT = "[0-9]{1,6}"
_HOURS = f"T({_COUNT}H({_COUNT}M({_COUNT}S)?)?|{_COUNT}M({_COUNT}S)?|{_COUNT}S)"
_YEARS = f"({_COUNT}Y({_COUNT}M({_COUNT}D)?)?|{_COUNT}M({_COUNT}D)?|{_COUNT}D)"
_LABEL = "[a-zA-Z0-9]([a-zA-Z0-9-]*[a-zA-Z0-9])?"
_SHORT_LABEL = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,39}[a-zA-Z0-9])?"  # six of them fit in 253 characters
_EMAIL = rf"[\w+-]+(['.][\w+-]+)*@({_LABEL}\.)+[a-zA-Z]{{2,}}"
_IN_URI = r"([\w.~!$&'()*+,;=:@/?-]|%[0-9a-fA-F]{2})*"
_PORT = "([0-5]?[0-9]{1,4}|6[0-4][0-9]{3}|65[0-4][0-9]{2})"
_HOST = rf"(({_LABEL}\.)*[a-zA-Z]([a-zA-Z0-9-]*[a-zA-Z0-9])?|{_IPV4}|\[::1\])"
_SERVER = rf"//([\w.~-]+(:[\w.~-]*)?@)?{_HOST}(:{_PORT})?([/?]{_IN_URI})?"
_URI = rf"([a-z][a-z0-9+.-]*:({_SERVER}|[a-zA-Z0-9+]{_IN_URI})|file:///{_IN_URI})(#{_IN_URI})?"
# An address with the length of its prefix. In a network, the bits past the prefix are zero.
_INTERFACE_4 = f"{_IPV4}(/(3[0-2]|[12]?[0-9]))?"
_INTERFACE_6 = f"{_IPV6}(/(12[0-8]|1[01][0-9]|[1-9]?[0-9]))?"
_NETWORK_4 = "|".join(
    r"\.".join([_OCTET] * n + ["0"] * (4 - n)) + f"/({'|'.join(map(str, range(8 * n, 33)))})"
    for n in range(5)
)
_NETWORK_6 = "|".join(
    [f"{_IPV6}/128"]
    + [f"({_GROUP}:){{{n}}}:/({'|'.join(map(str, range(16 * n, 128, 4)))})" for n in range(1, 8)]
)


def _base64(letter: str) -> str:
    return f"({letter}{{4}})*({letter}{{2}}==|{letter}{{3}}=)?"


def _uuid(version: str, variant: str) -> str:
    return (
        f"[0-9a-f]{{8}}-[0-9a-f]{{4}}-{version}[0-9a-f]{{3}}-{variant}[0-9a-f]{{3}}-[0-9a-f]{{12}}"
    )


# Each leaves out rare forms that validators disagree on.
_STANDARD = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": f"P({_YEARS}({_HOURS})?|{_HOURS}|{_COUNT}W)",
    "email": _EMAIL,
    "hostname": rf"{_SHORT_LABEL}(\.{_SHORT_LABEL}){{0,5}}",
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "uri": _URI,
    "uuid": _uuid("[0-9a-f]", "[0-9a-f]"),
}
_PYDANTIC = {
    "base64": _base64("[a-zA-Z0-9+/]"),
    "base64url": _base64(r"[\w-]"),
    "fraction": r"-?[0-9]+(\.[0-9]+|/[1-9][0-9]*)?",
    "ipv4interface": _INTERFACE_4,
    "ipv4network": _NETWORK_4,
    "ipv6interface": _INTERFACE_6,
    "ipv6network": _NETWORK_6,
    "ipvanyaddress": f"{_IPV4}|{_IPV6}",
    "ipvanyinterface": f"{_INTERFACE_4}|{_INTERFACE_6}",
    "ipvanynetwork": f"{_NETWORK_4}|{_NETWORK_6}",
    "name-email": rf"(\w+( \w+)* <{_EMAIL}>|{_EMAIL})",
} | {f"uuid{version}": _uuid(str(version), "[89ab]") for version in range(1, 9)}

FORMATS = frozenset(_STANDARD)
FORMAT_PATTERNS = _STANDARD | _PYDANTIC

# Pydantic writes an `HttpUrl` as a `uri` of at most this length, which is what browsers take.
WEB_ADDRESS_LENGTH = 2083
WEB_ADDRESS = rf"https?://{_HOST}(:{_PORT})?([/?]{_IN_URI}(#[\w-]{{0,40}})?)?"

# These take whatever the usual validators do, and more. A format that is not here has no such form.
_ANY_TIME = r"[0-9]{2}:[0-9]{2}(:[0-9]{2}([.,][0-9]+)?)?([zZ]|[+-][0-9]{2}(:?[0-9]{2})?)?"
WIDE_FORMAT_PATTERNS = {
    "date": f"{_DATE}|0000-{_DAY}",
    "time": _ANY_TIME,
    "date-time": f"[0-9]{{4}}-[0-9]{{2}}-[0-9]{{2}}[tT ]{_ANY_TIME}",
    "ipv4": _IPV4,
    "uuid": "[0-9a-fA-F]{8}(-?[0-9a-fA-F]{4}){3}-?[0-9a-fA-F]{12}",
}
