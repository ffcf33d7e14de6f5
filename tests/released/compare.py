"""Turns what a version prints into sets of promises. Today's must include the released ones."""

import re


def assert_kept(released: set[str], today: set[str]):
    assert released, "the released version promises nothing here, so the test is wrong"
    assert released <= today, "\n".join(["No longer true:", *sorted(released - today)])


def commands(help_text: str) -> list[str]:
    section = help_text.partition("Commands:\n")[2].partition("\n\n")[0]
    return re.findall(r"^  ([a-z][\w-]*)", section, re.MULTILINE)


def flags(help_text: str) -> set[str]:
    """The flags and arguments in clap's help, with their value forms and literal defaults."""
    entry = r"^ {2,6}(?:(-\w), )?((?:--[\w.-]+|[<\[][A-Z]\S*)(?: ?[<\[]\S+)?(?:\.\.\.)?)"
    pieces = re.split(entry, help_text, flags=re.MULTILINE)[1:]
    found = set()
    for short, form, description in zip(pieces[::3], pieces[1::3], pieces[2::3]):
        found.add(form)
        if form.startswith("["):  # An argument that may be left out can still be given.
            found.add(form.replace("[", "<").replace("]", ">"))
        if short:
            found.add(f"{short} is {form}")
        for default in re.findall(r"\[default: (\S+)\]", description):
            found.add(f"{form} defaults to {default}")
    return found


def schema(document: dict) -> set[str]:
    """What a JSON schema promises, keyed by each field's path so that definitions can be renamed."""

    def alternatives(node):
        if "$ref" in node:
            return alternatives(document["$defs"][node["$ref"].rpartition("/")[2]])
        if branches := node.get("anyOf") or node.get("oneOf"):
            return [leaf for branch in branches for leaf in alternatives(branch)]
        return [node]

    def walk(path, node):
        types = set()
        for leaf in alternatives(node):
            values = [leaf["const"]] if "const" in leaf else leaf.get("enum", [])
            stated = leaf.get("type", [json_type(value) for value in values])
            types.update([stated] if isinstance(stated, str) else stated)
            yield from (f"{path} may be {value!r}" for value in values)
            yield from (f"{path}.{name} is always there" for name in leaf.get("required", []))
            for name, field in leaf.get("properties", {}).items():
                yield from walk(f"{path}.{name}", field)
            for keyword, suffix in ("items", "[]"), ("additionalProperties", ".*"):
                if isinstance(leaf.get(keyword), dict):
                    yield from walk(path + suffix, leaf[keyword])
        yield f"{path} is {' or '.join(sorted(types))}"

    return set(walk("", document))


def json_type(value) -> str:
    names = {bool: "boolean", int: "number", float: "number", str: "string", list: "array"}
    return "null" if value is None else names.get(type(value), "object")


def shape(value, path="") -> set[str]:
    """The fields of a document and their types. A null may become known, but not the reverse."""
    found = {f"{path} is there"}
    if value is not None:
        found.add(f"{path} is {json_type(value)}")
    if isinstance(value, dict):
        found.update(*(shape(field, f"{path}.{name}") for name, field in value.items()))
    elif isinstance(value, list):
        found.update(*(shape(member, f"{path}[]") for member in value))
    return found


def metrics(text: str) -> set[str]:
    """Each metric's type and label names. Adding a label would break queries that join on labels."""
    found = {f"{name} is a {kind}" for name, kind in re.findall(r"(?m)^# TYPE (\w+) (\w+)", text)}
    for name, labels in re.findall(r"(?m)^(\w+)(\{.*\})? \S+$", text):
        names = re.findall(r'(\w+)="(?:[^"\\]|\\.)*"', labels)
        found.add(f"{name} has exactly the labels {sorted(names)}")
    return found


def finding(it: dict) -> str:
    keys = ("code", "severity", "scope", "launcher", "resource", "device", "port")
    return " ".join(str(it[key]) for key in keys)


def meaning(report: dict) -> set[str]:
    """What a report concludes, without its wording. Later versions may find more."""
    keys = ("schema", "host", "status", "cluster", "roles", "class", "required_memlock")
    found = {f"{key} is {report[key]}" for key in keys}
    found.add(f"devices are {[device['name'] for device in report['devices']]}")
    found.update(f"finds {finding(it)}" for it in report["findings"] if it["severity"] != "info")
    for launcher in report["launchers"]:
        if launcher["in_verdict"]:
            name, memlock = launcher["name"], launcher["job"]["memlock"]
            found.add(f"{name} is {launcher['status']}")
            if memlock["hard"] is not None:
                found.add(f"{name} gives {memlock['soft']}/{memlock['hard']}")
    return found


def cluster_meaning(summary: dict) -> set[str]:
    """What `cluster --json` made of the reports, without its wording."""
    found = {f"status is {summary['status']}", f"unread are {summary['unread']}"}
    for group in summary["groups"]:
        hosts = group["hosts"]["list"]
        keys = ("status", "cluster", "roles", "class", "usable_devices")
        found.update(f"{hosts}: {key} is {group[key]}" for key in keys)
        found.update(f"{hosts}: {key} is {value}" for key, value in group["settings"].items())
    for it in summary["findings"]:
        if it["severity"] != "info":
            found.add(f"{it['hosts']['list']}: finds {finding(it)}")
    return found
