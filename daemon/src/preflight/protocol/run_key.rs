//! The key that signs a run's messages.
//!
//! Another user can read or guess everything that srun tells its tasks. So rank 0 adds a random
//! secret to the key, and sends it in a MUNGE credential that only the job's user can decode.

use std::collections::HashMap;
use std::time::Duration;

use parking_lot::Mutex;
use rdma_health_probes::child::Runner;
use rdma_health_probes::munge;

/// Bounds the cache of decoded credentials. A rank needs one for each port that it tries.
const MAX_CACHED_CREDENTIALS: usize = 64;

pub struct RunKey {
    /// The part of the key that is derived from the launcher's variables.
    base: Vec<u8>,
    munge: Option<Munge>,
}

struct Munge {
    secret: String,
    credential: String,
    timeout: Duration,
    /// What `unmunge` made of each credential, since a rank may connect many times.
    decoded: Mutex<HashMap<String, Result<String, String>>>,
}

impl RunKey {
    pub fn plain(base: &[u8]) -> Self {
        Self { base: base.into(), munge: None }
    }

    /// Falls back to a plain key where MUNGE does not work for this process, as in most containers.
    pub fn with_munge(base: &[u8], timeout: Duration) -> Self {
        let seal = || {
            let secret = format!("{:032x}", u128::from_ne_bytes(super::channel::random().ok()?));
            let runner = Runner::new(timeout);
            let credential = munge::seal(&runner, &secret).ok()?;
            let works = munge::unseal(&runner, &credential).is_ok_and(|it| it == secret);
            works.then(|| Munge { secret, credential, timeout, decoded: Mutex::default() })
        };
        Self { base: base.into(), munge: seal() }
    }

    /// The key without MUNGE's secret, which is all that a rank of release 0.1.0 has.
    pub fn base(&self) -> &[u8] {
        &self.base
    }

    pub const fn has_munge(&self) -> bool {
        self.munge.is_some()
    }

    /// Returns the MUNGE credential that rank 0 sends (empty without MUNGE), and the signing key.
    pub fn for_server(&self) -> (&str, Vec<u8>) {
        let Some(munge) = &self.munge else { return ("", self.base.clone()) };
        (&munge.credential, [&self.base, munge.secret.as_bytes()].concat())
    }

    /// The key for a rank's notice that it lacks the secret. Any user may be able to derive it.
    pub fn without_secret(&self) -> Vec<u8> {
        [&self.base, &b" without the secret"[..]].concat()
    }

    /// Returns the key of the rank 0 that greeted with `credential`.
    pub async fn for_client(&self, credential: String) -> Result<Vec<u8>, String> {
        let secret = match (&self.munge, credential.is_empty()) {
            (None, true) => String::new(),
            (Some(munge), false) => munge.decode(credential).await?,
            (None, false) => return Err("it uses MUNGE, which does not work here".into()),
            (Some(_), true) => return Err("it has no MUNGE credential".into()),
        };
        Ok([&self.base, secret.as_bytes()].concat())
    }
}

impl Munge {
    async fn decode(&self, credential: String) -> Result<String, String> {
        if let Some(known) = self.decoded.lock().get(&credential) {
            return known.clone();
        }
        let (runner, text) = (Runner::new(self.timeout), credential.clone());
        let secret = tokio::task::spawn_blocking(move || munge::unseal(&runner, &text)).await;
        let secret = secret.map_err(|error| error.to_string())?;
        let secret = secret.map_err(|fault| format!("its MUNGE credential is refused: {fault}"));
        let mut decoded = self.decoded.lock();
        if decoded.len() < MAX_CACHED_CREDENTIALS {
            decoded.insert(credential, secret.clone());
        }
        secret
    }
}
