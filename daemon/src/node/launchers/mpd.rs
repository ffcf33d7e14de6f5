//! mpd, which a user starts on each node for MPICH2 or an old Intel MPI. Jobs inherit its limits.

use super::prelude::*;

pub struct Mpd;

impl Launcher for Mpd {
    fn profile() -> Profile<'static> {
        Profile::new("mpd", Kind::Private, &["mpd", "mpd.py"], &[])
    }

    fn read(_: &mut Survey, _: &Presence) -> Self {
        Self
    }
}
