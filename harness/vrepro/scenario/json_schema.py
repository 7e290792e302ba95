"""The JSON Schema of a scenario file, for editors."""

import json
from typing import Any

from vrepro.scenario.schema import BACKENDS, Scenario


def _as_override(schema: dict[str, Any], definitions: dict[str, Any]) -> dict[str, Any]:
    """What may stand in a profile: any part of the value, or null to remove it."""
    if "$ref" in schema:
        schema = definitions[schema["$ref"].rpartition("/")[2]]
    schema = {key: value for key, value in schema.items() if key != "required"}
    if "properties" in schema:
        schema["properties"] = {
            key: _as_override(value, definitions) for key, value in schema["properties"].items()
        }
    if isinstance(schema.get("additionalProperties"), dict):
        schema["additionalProperties"] = _as_override(schema["additionalProperties"], definitions)
    return {"anyOf": [schema, {"type": "null"}]}


def json_schema() -> str:
    schema = Scenario.model_json_schema()
    definitions = schema.pop("$defs")
    definitions["Override"] = _as_override(schema, definitions)
    override = {"$ref": "#/$defs/Override"}
    schema["properties"]["backends"] = {
        "description": "Overrides that apply under one backend.",
        "type": "object",
        "properties": dict.fromkeys(BACKENDS, override),
        "additionalProperties": False,
    }
    definitions["Override"]["anyOf"][0]["properties"]["backends"] = schema["properties"]["backends"]
    schema["properties"]["profiles"] = {
        "description": "Overrides by name. The top level is the profile `full`.",
        "type": "object",
        "additionalProperties": override,
    }
    schema["properties"]["profile"] = {
        "description": "The name of the top level, if that is not `full`. A stored scenario has it.",
        "type": "string",
    }
    draft = "https://json-schema.org/draft/2020-12/schema"
    return json.dumps({"$schema": draft, **schema, "$defs": definitions}, indent=1) + "\n"
