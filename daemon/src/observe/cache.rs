//! An answer that is costly to get, kept while what it depends on stays the same.

use std::time::{Duration, Instant};

use rdma_health_probes::Reading;

use super::guard::Guard;

/// How long 5,000 nodes leave the qmaster and the directory in peace.
pub const LIFETIME: Duration = Duration::from_secs(10 * 60);
const LIFETIME_OF_A_FAULT: Duration = Duration::from_secs(2 * 60);

pub struct Cache<K, V>(Option<(K, Reading<V>, Instant)>);

impl<K, V> Default for Cache<K, V> {
    fn default() -> Self {
        Self(None)
    }
}

impl<K: PartialEq, V: Clone> Cache<K, V> {
    /// `read` must note its source; a kept answer is noted here.
    pub fn get(
        &mut self,
        guard: &mut Guard,
        source: &str,
        key: K,
        read: impl FnOnce(&mut Guard) -> Reading<V>,
    ) -> Reading<V> {
        if let Some((old_key, reading, until)) = &self.0
            && *old_key == key
            && Instant::now() < *until
        {
            guard.note(source, reading.as_ref().err(), Duration::ZERO);
            return reading.clone();
        }
        let reading = read(guard);
        let lifetime = if reading.is_ok() { LIFETIME } else { LIFETIME_OF_A_FAULT };
        self.0 = Some((key, reading.clone(), Instant::now() + lifetime));
        reading
    }

    pub fn forget(&mut self) {
        self.0 = None;
    }
}
