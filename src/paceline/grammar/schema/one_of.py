"""`oneOf` as `anyOf`, which is the same thing once no value can fit two branches."""

OVERLAPPING_ONE_OF = (
    "The JSON schema has a oneOf whose branches may overlap, which a grammar cannot enforce. "
    "Use anyOf, or give each branch its own type or its own value of a required property."
)
