"""These functions take a JSON schema apart, for the formats of calls that write each argument by itself."""

import json
from typing import Any

Schema = dict[str, Any]
JSON_TYPES: dict[type, str] = {
    **{str: "string", bool: "boolean", int: "integer", float: "number"},
    **{list: "array", dict: "object", type(None): "null"},
}


def dereferenced(schema: Schema, root: Schema) -> Schema:
    """Return `schema` with the target of its `$ref` in that key's place. pydantic names enums and models so."""
    target: Any = root if "$ref" in schema else None
    for step in str(schema.get("$ref", "")).split("/")[1:]:
        target = target.get(step) if isinstance(target, dict) else None
    return target | _without(schema, "$ref") if isinstance(target, dict) else schema


def alternatives(schema: Any, root: Schema, followed: tuple[str, ...] = ()) -> list[Schema]:
    """Return the schemas whose union is `schema`. Each has one `type` or none, and a `const` for a value of an enum."""
    if not isinstance(schema, dict):
        return [{}]
    if "$ref" in schema:
        if schema["$ref"] in followed:
            return []
        return alternatives(dereferenced(schema, root), root, (*followed, schema["$ref"]))
    if schema.get("nullable"):
        return [*alternatives(_without(schema, "nullable"), root, followed), {"type": "null"}]
    for union in ("anyOf", "oneOf"):
        if union in schema:
            options = [one for option in schema[union] for one in alternatives(option, root, followed)]
            return [one for option in options for one in alternatives(_without(schema, union) | option, root, followed)]
    if "allOf" in schema:
        merged = _without(schema, "allOf")
        for part in schema["allOf"]:
            merged |= dereferenced(part, root)
        return alternatives(merged, root, followed)
    if "const" in schema or "enum" in schema:
        values = [schema["const"]] if "const" in schema else schema["enum"]
        return [{"type": JSON_TYPES[type(value)], "const": value} for value in values]
    if isinstance(schema.get("type"), list):
        return [schema | {"type": name} for name in schema["type"]]
    return [schema]


def of_property(root: Schema, key: str) -> Schema:
    """Return the schema of one property by itself. It holds all of `root`, to which its `$ref`s may point."""
    moved = json.loads(json.dumps(root).replace('"$ref": "#', '"$ref": "#/$defs/root'))
    return {"$defs": {"root": moved}, "allOf": [moved["properties"][key]]}


def _without(schema: Schema, key: str) -> Schema:
    return {name: value for name, value in schema.items() if name != key}
