"""What users of some crates can rely on, read from rustdoc's JSON (the crate rustdoc-types).

A promise is a line of text under a public path, so it does not matter in which module or crate
an item is defined, or how it is re-exported.
"""

import json
from collections import defaultdict
from pathlib import Path

# The compiler implements these by itself, and stable Rust cannot name them.
UNSTABLE_TRAITS = {"Freeze", "StructuralPartialEq", "TrivialClone", "UnsafeUnpin"}
TYPES = {"struct", "enum", "trait"}


def kind_of(value):
    """Splits a Rust enum as serde writes it: "name" or {"name": content}."""
    return (value, None) if isinstance(value, str) else next(iter(value.items()))


class Crates:
    """An item's key is the name of its crate and its id there."""

    def __init__(self, files: list[Path]):
        self.documents = {file.stem: json.loads(file.read_text()) for file in files}
        self.definitions = {
            (tuple(summary["path"]), summary["kind"]): (crate, int(number))
            for crate, document in self.documents.items()
            for number, summary in document["paths"].items()
            if summary["crate_id"] == 0 and number in document["index"]
        }
        self.paths = defaultdict(set)
        for crate, document in self.documents.items():
            self._walk(crate, (crate, document["root"]), ())

    def item(self, key):
        return self.documents[key[0]]["index"].get(str(key[1]))

    def summary(self, key):
        return self.documents[key[0]]["paths"][str(key[1])]

    def resolve(self, key):
        """Follows a reference into the crate that defines the item, if that is one of ours."""
        if self.item(key):
            return key
        summary = self.summary(key)
        return self.definitions.get((tuple(summary["path"]), summary["kind"]), key)

    def kind(self, key):
        item = self.item(key)
        return kind_of(item["inner"])[0] if item else self.summary(key)["kind"]

    def _walk(self, path, key, parents):
        self.paths[key].add(path)
        if self.item(key) and self.kind(key) == "module" and key not in parents:
            for name, member in self._exports(key, ()):
                self._walk(f"{path}::{name}", member, (*parents, key))

    def _exports(self, key, globbing):
        kind, inner = kind_of(self.item(key)["inner"])
        named, globbed = [], []
        for number in inner["variants" if kind == "enum" else "items"]:
            member = (key[0], number)
            item = self.item(member)
            if kind == "module" and item["visibility"] != "public":
                continue
            use = item["inner"].get("use")
            if not use:
                named.append((item["name"], member))
                continue
            target = self.resolve((key[0], use["id"]))
            if not use["is_glob"]:
                named.append((use["name"], target))
            elif self.item(target) and target not in globbing:
                globbed += self._exports(target, (*globbing, key))

        def slot(export):
            return export[0], self.kind(export[1]) in ("function", "constant", "static")

        taken = set(map(slot, named))
        return named + [export for export in globbed if slot(export) not in taken]


class Promises:
    """`lines` are the promises of `crates`, with types named by their paths in `released`."""

    def __init__(self, crates: Crates, released: Crates):
        self.crates = crates
        self.released_paths = set().union(*released.paths.values())
        self.lines = set()
        self.unnamed = set()
        for key, paths in crates.paths.items():
            for path in paths & self.released_paths:
                self.describe(path, key)
        described = set()
        while pending := self.unnamed - described:
            for key in pending:
                self.describe(self.name(key), key)
            described |= pending

    def name(self, key):
        if paths := self.crates.paths.get(key, set()) & self.released_paths:
            return min(paths, key=lambda path: (len(path), path))
        if item := self.crates.item(key):
            # Users still reach its fields and methods, through the item that mentions it.
            self.unnamed.add(key)
            return item["name"]
        # Other crates move their items between private modules too.
        path = self.crates.summary(key)["path"]
        return f"{path[0]}::{path[-1]}"

    def describe(self, path, key):
        self.lines.add(f"{path} is a public {self.crates.kind(key)}")
        if item := self.crates.item(key):
            self.member(path, item, Scope(self, key[0], {}))

    def member(self, path, item, scope):
        kind, inner = kind_of(item["inner"])
        if kind in TYPES | {"function", "type_alias"}:
            scope = scope.declaring(inner["generics"])
        if kind == "function":
            self.lines.add(f"{path}: {scope.function(inner)}")
            if inner["header"]["is_const"]:
                self.lines.add(f"{path} is const")
        elif kind in ("constant", "static", "assoc_const", "assoc_type", "type_alias"):
            self.lines.add(f"{path}: {scope.text(inner['type'])}")
        elif kind in TYPES:
            self.lines.add(f"{path} takes <{scope.generics(inner['generics'])}>")
            getattr(self, kind)(path, item, inner, scope)
            for number in inner["implementations" if kind == "trait" else "impls"]:
                self.implementation(scope.item(number)["inner"]["impl"], scope)

    def struct(self, path, item, inner, scope):
        form, content = kind_of(inner["kind"])
        numbers = content["fields"] if isinstance(content, dict) else content or []
        fields = [scope.item(number) for number in numbers]
        # The fields of a variant have the default visibility.
        public = [field for field in fields if field["visibility"] in ("public", "default")]
        for field in public:
            self.lines.add(f"{path}.{field['name']}: {scope.text(field['inner']['struct_field'])}")
        if len(public) == len(fields) and "non_exhaustive" not in item["attrs"]:
            names = ", ".join(sorted(field["name"] for field in fields))
            self.lines.add(f"{path} can be built ({form}) from exactly: {names}")

    def enum(self, path, item, inner, scope):
        variants = [scope.item(number) for number in inner["variants"]]
        can_be_cast = all(it["inner"]["variant"]["kind"] == "plain" for it in variants)
        if "non_exhaustive" not in item["attrs"]:
            self.lines.add(f"{path} can be matched without a wildcard")
        value = -1
        for variant in variants:
            name, content = f"{path}::{variant['name']}", variant["inner"]["variant"]
            self.lines.add(f"{name} is a variant")
            self.struct(name, variant, content, scope)
            value = int(content["discriminant"]["value"]) if content["discriminant"] else value + 1
            if can_be_cast:
                self.lines.add(f"{name} as isize is {value}")

    def trait(self, path, _item, inner, scope):
        required = []
        for member in map(scope.item, inner["items"]):
            self.member(f"{path}::{member['name']}", member, scope)
            kind, content = kind_of(member["inner"])
            default = {"function": "has_body", "assoc_const": "value", "assoc_type": "type"}[kind]
            if not content[default]:
                required.append(member["name"])
        self.lines.add(f"{path}: {scope.text(inner['bounds'])} needs exactly {sorted(required)}")
        if inner["is_dyn_compatible"]:
            self.lines.add(f"{path} can be dyn")

    def implementation(self, impl, scope):
        trait = impl["trait"]
        if impl["blanket_impl"] or impl["is_negative"]:
            return
        if trait and trait["path"].rpartition("::")[2] in UNSTABLE_TRAITS:
            return
        scope = Scope(self, scope.crate, {}).declaring(impl["generics"])
        scope.bound["Self"] = scope.text(impl["for"])
        header = f"{scope.path(trait)} for " if trait else ""
        header = f"impl<{scope.generics(impl['generics'])}> {header}{scope.bound['Self']}"
        if trait:
            self.lines.add(header)
        for member in filter(None, map(scope.item, impl["items"])):
            # The trait fixes its methods' signatures.
            if "assoc_type" in member["inner"] if trait else member["visibility"] == "public":
                self.member(f"{header}::{member['name']}", member, scope)


class Scope:
    """Writes types as text. Aliases, `Self` and the names of parameters are resolved."""

    def __init__(self, promises: Promises, crate: str, bound: dict[str, str]):
        self.promises, self.crate, self.bound = promises, crate, bound

    def item(self, number):
        return self.promises.crates.item((self.crate, number))

    def declaring(self, generics):
        names = [it["name"] for it in generics["params"] if "lifetime" not in it["kind"]]
        first = len(self.bound)
        numbered = {name: f"T{number}" for number, name in enumerate(names, first)}
        return Scope(self.promises, self.crate, self.bound | numbered)

    def generics(self, generics):
        """The same whether a bound stands at its parameter or after `where`."""
        bounds = defaultdict(list)
        for parameter in generics["params"]:
            kind, content = kind_of(parameter["kind"])
            if kind != "lifetime" and not content.get("is_synthetic"):
                bounds[self.bound[parameter["name"]]] += content.get("bounds", [])
        for predicate in generics["where_predicates"]:
            if content := predicate.get("bound_predicate"):
                bounds[self.text(content["type"])] += content["bounds"]
        return ", ".join(f"{name}: {self.sum(bounds[name])}" for name in sorted(bounds))

    def sum(self, bounds):
        return " + ".join(sorted(map(self.text, bounds)))

    def function(self, inner):
        words = [word for word in ("unsafe", "async") if inner["header"][f"is_{word}"]]
        generics = self.generics(inner["generics"]) if "generics" in inner else ""
        inputs = self.text([type_ for _name, type_ in inner["sig"]["inputs"]])
        return " ".join(
            [*words, f"fn<{generics}>({inputs}) -> {self.text(inner['sig']['output'])}"]
        )

    def path(self, path):
        crates = self.promises.crates
        key = crates.resolve((self.crate, path["id"]))
        form, given = kind_of(path["args"] or {"angle_bracketed": {"args": [], "constraints": []}})
        if form == "parenthesized":
            name = self.promises.name(key)
            return f"{name}({self.text(given['inputs'])}) -> {self.text(given['output'])}"
        arguments = [self.text(it) for it in given["args"] if "lifetime" not in it]
        if crates.item(key) and (alias := crates.item(key)["inner"].get("type_alias")):
            names = [it["name"] for it in alias["generics"]["params"] if "type" in it["kind"]]
            return Scope(self.promises, key[0], dict(zip(names, arguments))).text(alias["type"])
        arguments += [f"{it['name']} = {self.text(it['binding'])}" for it in given["constraints"]]
        return self.promises.name(key) + (f"<{', '.join(arguments)}>" if arguments else "")

    def text(self, value):
        if value is None:
            return "()"
        if isinstance(value, list):
            return ", ".join(map(self.text, value))
        match kind_of(value):
            case "resolved_path", path:
                return self.path(path)
            case "primitive", name:
                return name
            case "generic", name:
                return self.bound.get(name, name)
            case "type" | "equality", inner:
                return self.text(inner)
            case "tuple", members:
                return f"({self.text(members)},)" if members else "()"
            case "slice", inner:
                return f"[{self.text(inner)}]"
            case "array", inner:
                return f"[{self.text(inner['type'])}; {inner['len']}]"
            case "const", inner:
                return inner["expr"]
            case "borrowed_ref" | "raw_pointer" as kind, inner:
                sign = "&" if kind == "borrowed_ref" else "*"
                lifetime = "'static " if inner.get("lifetime") == "'static" else ""
                return f"{sign}{lifetime}{'mut ' * inner['is_mutable']}{self.text(inner['type'])}"
            case "function_pointer", inner:
                return self.function(inner)
            case "impl_trait", bounds:
                return f"impl {self.sum(bounds)}"
            case "dyn_trait", inner:
                return "dyn " + " + ".join(sorted(self.path(it["trait"]) for it in inner["traits"]))
            case "trait_bound", inner:
                return "?" * (inner["modifier"] == "maybe") + self.path(inner["trait"])
            case "outlives", lifetime:
                return lifetime if lifetime == "'static" else "'_"
            case "use", _:
                return "use<..>"
            case "qualified_path", inner:
                return f"{self.text(inner['self_type'])}::{inner['name']}"
        raise NotImplementedError(f"rustdoc wrote a type of a new kind: {value}")


def broken_promises(released: Crates, today: Crates) -> list[str]:
    return sorted(Promises(released, released).lines - Promises(today, released).lines)
