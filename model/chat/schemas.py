"""JSON schemas as clients write them, put into the forms that a grammar can hold."""

from collections.abc import Iterator
from typing import Any, TypeAlias
from urllib.parse import unquote

Schema: TypeAlias = Any  # an object, or true or false; and from a client, anything

BY_NAME = ("properties", "patternProperties", "$defs", "definitions", "dependentSchemas")
NESTED = (
    *("items", "prefixItems", "additionalItems", "additionalProperties", "propertyNames", "contains"),
    *("anyOf", "oneOf", "allOf", "not", "if", "then", "else"),
)
NOTES = ("title", "description", "examples", "default", "$comment", "$id", "$schema")
ANY_STRING = ("binary", "path", "file-path", "directory-path", "password")  # formats that no string breaks
UUID = "^[0-9a-f]{{8}}-[0-9a-f]{{4}}-{version}[0-9a-f]{{3}}-[89ab][0-9a-f]{{3}}-[0-9a-f]{{12}}$"
UUID_VERSIONS = {f"uuid{version}": UUID.format(version=version) for version in range(1, 9)}
MOST_BRANCHES = 256  # followed from one schema, which may refer to itself


def enforceable(schema: Schema, root: Schema = None, home: str = "#") -> Schema:
    """The same values, without notes. Its references to its own parts start at `home`."""
    root = schema if root is None else root
    if isinstance(schema, list):
        return [enforceable(part, root, home) for part in schema]
    if not isinstance(schema, dict):
        return schema
    own = {key: part for key, part in _with_named_keys(schema, root).items() if key not in NOTES}
    for key, part in own.items():
        if key in BY_NAME and isinstance(part, dict):
            own[key] = {name: enforceable(one, root, home) for name, one in part.items()}
        elif key in NESTED:
            own[key] = enforceable(part, root, home)
    if (path := _local_path(schema, root)) is not None:
        own["$ref"] = home + path
    if own.get("format") in ANY_STRING:
        del own["format"]
    elif own.get("format") in tuple(UUID_VERSIONS) and "pattern" not in own:
        own["pattern"] = UUID_VERSIONS[own.pop("format")]
    if own.get("uniqueItems") is False or ("uniqueItems" in own and own.get("maxItems") in (0, 1)):
        del own["uniqueItems"]
    return own


def branches(schema: Schema, root: Schema) -> Iterator[dict[str, Any]]:
    """The plain schemas of which a value must fit one, behind any references and unions."""
    waiting = [schema]
    for _ in range(MOST_BRANCHES):
        if not waiting:
            return
        if not isinstance(one := waiting.pop(), dict):
            yield from [{}] if one else []
        elif (path := _local_path(one, root)) is not None:
            waiting.append(_found(root, path))
        elif isinstance(parts := one.get("anyOf") or one.get("oneOf") or one.get("allOf"), list):
            waiting += reversed(parts)
        else:
            yield one


def may_be(branch: dict[str, Any], kind: str) -> bool:
    kinds = branch.get("type", kind)
    return kind in kinds if isinstance(kinds, list) else kind == kinds


def listed_values(branch: dict[str, Any]) -> list[Any] | None:
    values = [branch["const"]] if "const" in branch else branch.get("enum")
    return values if isinstance(values, list) else None


def _local_path(schema: dict[str, Any], root: Schema) -> str | None:
    """Of a reference into the same document, which may name that by its `$id`."""
    if not isinstance(target := schema.get("$ref"), str):
        return None
    document, _, path = target.partition("#")
    own_id = root.get("$id") if isinstance(root, dict) else None
    return path if not document or document == str(own_id).removesuffix("#") else None


def _found(root: Schema, path: str) -> Schema:
    for step in path.split("/")[1:]:
        root = root.get(unquote(step).replace("~1", "/").replace("~0", "~")) if isinstance(root, dict) else None
    return root


def _with_named_keys(schema: dict[str, Any], root: Schema) -> dict[str, Any]:
    """A mapping whose keys come from a list, or fit a pattern, is said with `properties` or `patternProperties`."""
    if "propertyNames" not in schema or schema.keys() & {"properties", "patternProperties"}:
        return schema
    rest = {key: part for key, part in schema.items() if key != "propertyNames"}
    keys, value = list(branches(schema["propertyNames"], root)), schema.get("additionalProperties", True)
    rules = {key for branch in keys for key in branch} - {"type", *NOTES}
    if all(map(listed_values, keys)):
        names = (str(name) for branch in keys for name in listed_values(branch) or ())
        return rest | {"properties": dict.fromkeys(names, value), "additionalProperties": False}
    if rules == {"pattern"} and len(keys) == 1:
        return rest | {"patternProperties": {str(keys[0]["pattern"]): value}, "additionalProperties": False}
    return schema if rules else rest
