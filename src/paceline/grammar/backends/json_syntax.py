"""Rules of JSON's syntax that lm-format-enforcer lets slip, as a small state machine."""

from enum import Enum, auto

from paceline.grammar.vocabulary import TokenSet, token_set


class Place(Enum):
    OUTSIDE = auto()
    AFTER_OPENER = auto()
    AFTER_COMMA = auto()
    STRING_START = auto()
    IN_STRING = auto()
    IN_ESCAPE = auto()


_BANNED_AT = {Place.AFTER_OPENER: ",", Place.AFTER_COMMA: ",]}"}
_AFTER = {
    '"': Place.STRING_START,
    ",": Place.AFTER_COMMA,
    "[": Place.AFTER_OPENER,
    "{": Place.AFTER_OPENER,
}


class JsonSyntax:
    def __init__(self, texts: dict[int, str], is_compact: bool, counts_length: bool) -> None:
        """With `counts_length` no string starts with a space, which the library would not count."""
        self._texts = texts
        self._is_compact = is_compact
        self._counts_length = counts_length
        self._allowed: dict[Place, TokenSet] = {}

    def allowed(self, place: Place) -> TokenSet:
        if place not in self._allowed:
            ids = (i for i, text in self._texts.items() if self.after(place, text))
            self._allowed[place] = token_set(ids)
        return self._allowed[place]

    def after(self, place: Place, text: str) -> Place | None:
        """None if the token may not stand here."""
        if "\\" in text and len(text) > 1:  # the library would count an escape as two characters
            return None
        if len(text) > 2 and text[1:].isalnum():  # most tokens; the rest of a word changes nothing
            text = text[:2]
        for character in text:
            if (following := self._after_character(place, character)) is None:
                return None
            place = following
        return place

    def _after_character(self, place: Place, character: str) -> Place | None:
        if place is Place.IN_ESCAPE:  # with no \u, there are no surrogates to pair
            return Place.IN_STRING if character in '"\\/bfnrt' else None
        if place in (Place.STRING_START, Place.IN_STRING):
            is_uncounted = character == " " and place is Place.STRING_START and self._counts_length
            if character < " " or is_uncounted:
                return None
            return {'"': Place.OUTSIDE, "\\": Place.IN_ESCAPE}.get(character, Place.IN_STRING)
        if character in " \t\r\n":
            return None if self._is_compact else place
        if character in _BANNED_AT.get(place, ""):
            return None
        return _AFTER.get(character, Place.OUTSIDE)
