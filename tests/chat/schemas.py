"""Seeded random JSON schemas, over the keywords that can be enforced."""

import random

KEYS = ["a", "b", "city", "Name", "zip_code", "x-y", "é", "items", "type"]
ODD_KEYS = ["two words", 'say "hi"', "a>b", "k:v"]
STRINGS = [
    {},
    {"maxLength": 6},
    {"minLength": 2, "maxLength": 4},
    {"pattern": "^[a-c]{2}-[0-9]{1,3}$"},
    *({"format": name} for name in ("date", "time", "date-time", "uuid", "ipv4")),
    {"enum": ["12", "true", "null", "a b", " é\n"]},
    {"enum": ["", "<b>", "\\"]},
    {"const": "3.10"},
]
LEAVES = [
    *({"type": "string", **more} for more in STRINGS),
    {"type": "integer"},
    {"type": "integer", "minimum": -5, "exclusiveMaximum": 120},
    {"type": "integer", "multipleOf": 7, "minimum": 1, "maximum": 999},
    {"type": "number", "minimum": 0.5, "maximum": 2.25},
    {"type": "number"},
    {"type": "boolean"},
    {"type": "null"},
    {"type": ["string", "null"], "maxLength": 5},
    {"type": ["string", "integer"], "minimum": 100, "maxLength": 2},
    {"enum": [1, "1", None, [1], {"a": 2}]},
    {"enum": ["x", None]},
    {"oneOf": [{"type": "boolean"}, {"type": "string", "maxLength": 3}]},
    {"allOf": [{"type": "integer", "minimum": 3}, {"maximum": 9}]},
    {"description": "Anything."},
]


def random_schema(seed):
    """Its root is an object, as a tool's is."""
    chance, defs = random.Random(seed), {}

    def an_object(depth):
        keys = chance.sample(KEYS + ODD_KEYS * (chance.random() < 0.2), chance.randrange(5 - depth))
        properties = {key: value(depth + 1) for key in keys}
        required = [key for key in keys if chance.random() < 0.7]
        others = chance.choice([False, False, False, {"type": "boolean"}])
        return {"type": "object", "properties": properties, "required": required, "additionalProperties": others}

    def value(depth):
        match chance.choice(["leaf"] * 5 + ["object", "array", "tuple", "union", "ref", "tree"] * (depth < 3)):
            case "object":
                return an_object(depth)
            case "array":
                counts = chance.choice([{}, {"minItems": 1}, {"maxItems": 1}, {"minItems": 2, "maxItems": 3}])
                return {"type": "array", "items": value(depth + 1), **counts}
            case "tuple":
                return {"type": "array", "prefixItems": [value(3), value(3)], "items": False}
            case "union":
                return {"anyOf": [value(depth + 1), chance.choice([{"type": "null"}, value(depth + 1)])]}
            case "ref":
                target = value(depth + 1)
                defs[name := f"D{len(defs)}"] = target
                return {"$ref": f"#/$defs/{name}"}
            case "tree":
                return {"anyOf": [{"$ref": "#"}, {"type": "null"}]}
        return chance.choice(LEAVES)

    return an_object(0) | ({"$defs": defs} if defs else {})
