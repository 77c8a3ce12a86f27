"""Random schemas made together with values that fit them, and random spellings of JSON."""

import json

NAMES = ["path", "offset", "limit", "a", "ab", "", "é", "a/b", 'q"', "🙂", "new\nline", "type"]
WORDS = [
    "a",
    "Zz",
    " ",
    "é",
    "/",
    '"',
    "\\",
    "\n",
    "\t",
    "\x01",
    "\x7f",
    "🙂",
    "漢",
    "</tool_call>",
]
PATTERNS = {
    r"^[a-z]+/\d{2}$": ["a/12", "path/00"],
    r"^\w+$": ["snake_case", "A1"],
    r"é.?$": ["café", 'é"'],
    r"^(?!\.)(?!.*\.\.)[a-z.]+$": ["a.b", "a."],
    r"^[^a]*$": ["", "🙂\n\\", "\x01"],
    r"(?i)^x-": ["X-1", "x-"],
}
FORMATS = {
    "date": "2024-02-29",
    "date-time": "2024-02-29T10:00:00.5+01:00",
    "uuid": "123e4567-e89b-12d3-a456-426614174000",
    "email": "a@example.com",
}
_SHORT = dict(zip('"\\/\b\f\n\r\t', '"\\/bfnrt', strict=True))


def record(rng, depth=2):
    """The schema of an object, and a function that draws one of its values."""
    fields = {name: any_type(rng, depth) for name in rng.sample(NAMES, rng.randrange(1, 5))}
    required = [name for name in fields if rng.random() < 0.5]
    schema = {"type": "object", "properties": {n: s for n, (s, _) in fields.items()}}

    def draw():
        return {n: make() for n, (_, make) in fields.items() if n in required or rng.random() < 0.7}

    return schema | {"required": required} | rng.choice([{}, {"additionalProperties": False}]), draw


def any_type(rng, depth):
    def words(least=0, most=4):
        return "".join(rng.choices(WORDS, k=most + least))[: rng.randint(least, most)]

    low, high = sorted(rng.randint(-2000, 2000) for _ in "ab")
    pattern, name = rng.choice(list(PATTERNS)), rng.choice(list(FORMATS))
    listed = [words(), 3, 2.5, None, True, {"b": [1], "a": "é"}]
    options = [
        ({"type": "string"}, lambda: words(0, 20)),
        ({"type": "string", "minLength": 2, "maxLength": 3}, lambda: words(2, 3)),
        ({"type": "string", "pattern": pattern}, lambda: rng.choice(PATTERNS[pattern])),
        ({"type": "string", "format": name}, lambda: FORMATS[name]),
        ({"type": "integer", "minimum": low, "maximum": high}, lambda: rng.randint(low, high)),
        ({"minimum": low / 8, "maximum": high / 8}, lambda: rng.randint(low, high) / 8),
        ({"type": "number"}, lambda: rng.choice([0, -1.5, 1e-7, 1e22])),
        ({"type": ["boolean", "null"]}, lambda: rng.choice([True, False, None])),
        ({"enum": listed}, lambda: rng.choice(listed)),
        ({}, lambda: rng.choice([*listed, [[{}]], {words(): []}])),
    ]
    if not depth or rng.random() < 0.6:
        return rng.choice(options)
    (one, draw), (other, draw_other) = any_type(rng, depth - 1), record(rng, depth - 1)
    return rng.choice(
        [
            (other, draw_other),
            ({"allOf": [other, {"type": "object"}]}, draw_other),
            ({"anyOf": [one, other]}, lambda: rng.choice([draw, draw_other])()),
            ({"type": "array", "items": other}, lambda: [draw_other(), draw_other()]),
            ({"prefixItems": [one, other]}, lambda: [draw(), draw_other()][: rng.randrange(3)]),
            ({"additionalProperties": one}, lambda: {words(): draw(), words(): draw()}),
        ]
    )


def spelled(value, rng, most_spaces):
    """With keys in a random order, random whitespace, and random escapes."""

    def space():
        return "".join(rng.choices(" \t\r\n", k=rng.choice([0, 0, 1, 2, most_spaces])))

    def character(c):
        units = c.encode("utf-16-be").hex(" ", 2).split()
        ways = ["".join("\\u" + rng.choice([unit, unit.upper()]) for unit in units)]
        ways += ["\\" + _SHORT[c]] if c in _SHORT else []
        return rng.choice(ways + [c] * 2 * (c >= " " and c not in '"\\'))

    def write(value):
        if isinstance(value, str):
            return f'"{"".join(map(character, value))}"'
        if isinstance(value, list):
            return f"[{joined([*map(write, value)])}]"
        if isinstance(value, dict):
            pairs = [f"{write(k)}{space()}:{space()}{write(v)}" for k, v in value.items()]
            return f"{{{joined(rng.sample(pairs, len(pairs)))}}}"
        return json.dumps(value)

    def joined(items):
        return ",".join(space() + item + space() for item in items) or space()

    return write(value)
