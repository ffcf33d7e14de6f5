//! Finds which user started a process's program. A setuid program can become root and still have
//! the name and the limits that its caller chose.

use std::collections::BTreeMap;
use std::path::Path;

use crate::{Optional, Reading, attribute};

/// The real user id at the time of the exec: getauxval(3).
const AT_UID: u64 = 11;
const MAX_VECTOR_BYTES: usize = 4096;

/// Maps each of `pids` that still runs to the real uid that it had at its exec. Only root can read
/// this uid for root's processes.
pub fn uids(procfs: &Path, pids: &[u32]) -> Reading<BTreeMap<u32, u64>> {
    let mut uids = BTreeMap::new();
    for &pid in pids {
        let file = procfs.join(format!("{pid}/auxv"));
        let vector = match attribute::bytes(&file, MAX_VECTOR_BYTES).optional() {
            Err(_) if !attribute::exists(&file)? => None,
            vector => vector?,
        };
        uids.extend(vector.as_deref().and_then(uid_in).map(|uid| (pid, uid)));
    }
    Ok(uids)
}

/// The auxiliary vector holds pairs of a small key and a value, in 32-bit or 64-bit words.
fn uid_in(vector: &[u8]) -> Option<u64> {
    let mut words: Vec<u64> =
        vector.as_chunks().0.iter().map(|it| u64::from_ne_bytes(*it)).collect();
    if *words.first()? > u64::from(u8::MAX) {
        words = vector.as_chunks().0.iter().map(|it| u32::from_ne_bytes(*it).into()).collect();
    }
    words.as_chunks().0.iter().find_map(|&[key, value]| (key == AT_UID).then_some(value))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_uid_is_found_in_words_of_either_width() {
        for uid in [0, 1000] {
            let words = [33, 0x7000, 6, 4096, 11, uid, 12, 0, 0, 0];
            let narrow = words.map(u32::to_ne_bytes).concat();
            let wide = words.map(|word| u64::from(word).to_ne_bytes()).concat();
            assert_eq!([uid_in(&narrow), uid_in(&wide)], [Some(uid.into()); 2]);
            assert_eq!([uid_in(&wide[..44]), uid_in(&[])], [None; 2]);
        }
    }

    #[test]
    fn this_process_was_started_by_its_own_user() {
        let (pid, uid) = (std::process::id(), rustix::process::getuid().as_raw());
        assert_eq!(uids(Path::new("/proc"), &[pid, u32::MAX]), Ok([(pid, uid.into())].into()));
    }
}
