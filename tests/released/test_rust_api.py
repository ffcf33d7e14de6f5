"""The public Rust items of both crates, and the comparison itself on two small crates."""

import os
import shutil
import subprocess
import tomllib
from pathlib import Path

import pytest

from rust_api import Crates, Promises, broken_promises
from versions import RELEASED, TODAY


def crates_in(folder):
    return Crates([Path(folder, f"{name}.json") for name in ("rdma_health", "rdma_health_probes")])


def test_released_items_keep_their_paths_and_signatures():
    released = crates_in(os.environ["RELEASED"])
    assert len(Promises(released, released).lines) > 2000
    broken = broken_promises(released, crates_in(os.environ["TODAYS_RUSTDOC"]))
    assert not broken, "\n".join(["No longer true:", *broken])


@pytest.mark.parametrize("crate", ["daemon", "probes"])
def test_cargo_features_stay(crate):
    released, today = (
        tomllib.loads((version.source / crate / "Cargo.toml").read_text()).get("features", {})
        for version in (RELEASED, TODAY)
    )
    assert released.keys() <= today.keys()


LOWER = """
#[derive(Clone)] pub struct Limit { pub bytes: u64 }
pub type Reading<T> = Result<T, Limit>;
"""
UPPER = """
pub mod report {
    pub use lower::Limit;
    pub enum Code { Low, Gone }
    pub enum Event { Lost { port: u8 } }
    pub struct Report { pub host: String, pub group: crate::private::Group }
    pub struct Opaque { count: u8 }
    impl Opaque { pub const fn new(count: u8) -> Self { Self { count } } }
    pub fn read<T: Clone>(name: &str, like: T) -> lower::Reading<u32> { loop {} }
    pub trait Source { fn name(&self) -> u8; }
    pub const PORT: u16 = 1;
}
mod private { pub struct Group { pub size: usize } }
"""
MOVED = "pub mod report { pub use crate::model::*; } mod model {"
HARMLESS = {
    "moved and re-exported by glob": ("pub mod report {", MOVED),
    "module renamed": ("pub mod report {", "pub use model as report; pub mod model {"),
    "variant added": ("Low, Gone", "Low, Gone, New"),
    "item added": ("pub const PORT", "pub fn new() {} pub const PORT"),
    "private field changed": ("Opaque { count: u8 }", "Opaque { pub(crate) count: u8 }"),
    "alias spelled out": ("lower::Reading<u32>", "Result<u32, Limit>"),
    "Self spelled out": ("-> Self", "-> Opaque"),
    "parameters renamed": ("<T: Clone>(name: &str, like: T)", "<U: Clone>(text: &str, as_: U)"),
    "method with a default": ("-> u8; }", "-> u8; fn more(&self) {} }"),
}
BREAKING = {
    "item made private": ("pub const PORT", "pub(crate) const PORT", "report::PORT is a public"),
    "constant retyped": ("PORT: u16", "PORT: u32", "PORT: u16"),
    "re-export dropped": ("pub use lower", "use lower", "upper::report::Limit is a public"),
    "re-export forked": ("pub use lower::Limit;", "pub struct Limit;", "report::Limit.bytes"),
    "other crate's field retyped": ("bytes: u64", "bytes: u32", "upper::report::Limit.bytes: u64"),
    "derive dropped": ("#[derive(Clone)]", "", "Clone for lower::Limit"),
    "alias changed": ("Result<T, Limit>", "Option<T>", "report::read: fn"),
    "parameter retyped": ("name: &str", "name: String", "report::read: fn"),
    "return retyped": ("Reading<u32>", "Reading<u64>", "report::read: fn"),
    "bound added": ("T: Clone", "T: Clone + Send", "report::read: fn"),
    "method made private": ("pub const fn", "const fn", "Opaque::new: fn"),
    "const dropped": ("pub const fn", "pub fn", "Opaque::new is const"),
    "field added": ("pub host", "pub more: u8, pub host", "Report can be built"),
    "private field added": ("pub host", "more: u8, pub host", "Report can be built"),
    "struct sealed": ("pub struct Report", "#[non_exhaustive] pub struct Report", "can be built"),
    "enum sealed": ("pub enum Code", "#[non_exhaustive] pub enum Code", "without a wildcard"),
    "variant removed": ("Low, Gone", "Low", "Code::Gone is a variant"),
    "variant renumbered": ("Low, Gone", "Low, New, Gone", "Code::Gone as isize is 1"),
    "variant's field added": ("port: u8", "port: u8, more: u8", "Event::Lost can be built"),
    "no longer Send": ("host: String", "host: std::rc::Rc<str>", "Send for upper::report::Report"),
    "unnamed type's field retyped": ("size: usize", "size: u8", "Group.size: usize"),
    "required method added": ("-> u8; }", "-> u8; fn more(&self); }", "needs exactly"),
}


def document(folder, crate, source):
    (folder / f"{crate}.rs").write_text(source)
    common = ["--edition=2024", "--crate-type=lib", "--cap-lints=allow", f"{crate}.rs"]
    json = ["-Zunstable-options", "--output-format=json", "--document-private-items", "--out-dir=."]
    options = {"cwd": folder, "env": os.environ | {"RUSTC_BOOTSTRAP": "1"}}
    if crate == "lower":
        subprocess.run(["rustc", *common, "--emit=metadata"], check=True, **options)
    subprocess.run(
        ["rustdoc", *common, *json, "--extern=lower=liblower.rmeta"], check=True, **options
    )


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("crates")
    document(folder, "lower", LOWER)
    document(folder, "upper", UPPER)
    return folder


def broken_by(old, new, original, folder):
    assert (LOWER + UPPER).count(old) == 1
    shutil.copytree(original, folder, dirs_exist_ok=True)
    if old in LOWER:
        document(folder, "lower", LOWER.replace(old, new))
    document(folder, "upper", UPPER.replace(old, new))
    return broken_promises(*(Crates(list(it.glob("*.json"))) for it in (original, folder)))


@pytest.mark.parametrize("change", HARMLESS)
def test_the_comparison_allows(change, original, tmp_path):
    assert broken_by(*HARMLESS[change], original, tmp_path) == []


@pytest.mark.parametrize("change", BREAKING)
def test_the_comparison_refuses(change, original, tmp_path):
    old, new, promise = BREAKING[change]
    assert promise in "\n".join(broken_by(old, new, original, tmp_path))
