//! A container inherits containerd's limits, unless its own specification sets them.

use super::{Kind, Launcher, Presence, Profile, Survey};

pub struct Containerd;

impl Launcher for Containerd {
    fn profile() -> Profile<'static> {
        Profile::new("containerd", Kind::Other, &["containerd"], &["containerd.service"])
            .starting("containerd's containers")
    }

    fn read(_: &mut Survey, _: &Presence) -> Self {
        Self
    }
}
