"""Merging a scenario's layers: top level, profile, backend section, `--set`."""

from typing import Any

from vrepro.errors import InputError
from vrepro.syntax.flags import with_canonical_names
from vrepro.syntax.yaml_text import Mapping, parse_yaml
from vrepro.text import suggestion


def merged(base: Mapping, override: Mapping) -> Mapping:
    """Mappings merge key by key, null removes a key, and anything else replaces."""
    result = Mapping(base.place)
    for key, value in base.items():
        result.put(key, value, base.places[key])
    for key, value in override.items():
        if value is None:
            result.pop(key, None)
            continue
        if isinstance(value, Mapping) and key not in ("profiles", "backends"):
            below = result.get(key)
            value = merged(below if isinstance(below, Mapping) else Mapping(value.place), value)
        result.put(key, value, override.places[key])
    return result


def applied(base: Mapping, layer: Mapping) -> Mapping:
    """`layer` over `base`, with its flags respelled first so that they meet those below."""
    servers = layer.get("servers")
    for holder in (layer, *(servers.values() if isinstance(servers, Mapping) else ())):
        if isinstance(holder, Mapping) and isinstance(holder.get("flags"), Mapping):
            holder["flags"] = with_canonical_names(holder["flags"])
    return merged(base, layer)


def sections(document: Mapping, key: str) -> dict[str, Mapping]:
    """The named overrides under `profiles` or `backends`."""
    named = document.get(key) or Mapping()
    if not isinstance(named, Mapping):
        raise InputError(f"{document.places[key]}: '{key}' takes a mapping of names to overrides")
    for name, section in named.items():
        if section is not None and not isinstance(section, Mapping):
            raise InputError(f"{named.places[name]}: '{name}' takes a mapping of the keys to override")
        if section and "profiles" in section:
            raise InputError(f"{section.places['profiles']}: 'profiles' belongs at the top level; move it")
    return {name: section or Mapping(named.places[name]) for name, section in named.items()}


class Varied(str):
    """A `KEY=VALUE` that came from --vary, which its errors then name."""


def with_setting(document: Mapping, setting: str) -> Mapping:
    """Apply one `KEY=VALUE`. A step is named by its name or index: `steps.0.requests.count=4`."""
    key, equals, text = setting.partition("=")
    place = f"--vary {key}" if isinstance(setting, Varied) else f"--set {key}"
    if not equals or not all(key.split(".")):
        raise InputError(f"--set {setting}: write it as KEY=VALUE, such as flags.block-size=64")
    path = key.split(".")
    # An environment value is text, whatever it looks like: `a: b` or `[1]` is no YAML there.
    own = path[2:] if path[0] == "servers" else path
    is_text = own[:1] == ["env"] and len(own) == 2 and text != "null" and not text.startswith(("'", '"'))
    value = text if is_text else parse_yaml(text, place, numbered=False)
    if path[0] == "steps" and len(path) > 2:
        steps = list(document.get("steps") or [])
        index = _step_index(steps, path[1], place)
        steps[index] = merged(steps[index], _nested(path[2:], value, place))
        path, value = ["steps"], steps
    return applied(document, _nested(path, value, place))


def _nested(path: list[str], value: Any, place: str) -> Mapping:
    mapping = Mapping(place)
    mapping.put(path[0], _nested(path[1:], value, place) if path[1:] else value, place)
    return mapping


def _step_index(steps: list[Any], name: str, place: str) -> int:
    indices = {str(index): index for index in range(len(steps))}
    indices |= {step["name"]: index for index, step in enumerate(steps) if step.get("name")}
    if name not in indices:
        raise InputError(f"{place}: there is no step '{name}'; {suggestion(name, indices)}")
    return indices[name]
