//! The key that signs a run's messages.
//!
//! Whatever srun tells its tasks, another user can read or guess. So rank 0 then adds a random
//! secret, and greets each rank with it in a MUNGE credential that only the job's user can decode.

use std::collections::HashMap;
use std::time::Duration;

use parking_lot::Mutex;
use rdma_health_probes::child::Runner;
use rdma_health_probes::munge;

use super::wire;

/// More than the ports at which a rank looks, each of which may be another run's.
const REMEMBERED: usize = 64;

pub struct RunKey {
    /// What follows from the launcher's variables.
    base: Vec<u8>,
    sealed: Option<Sealed>,
}

struct Sealed {
    secret: String,
    credential: String,
    timeout: Duration,
    /// By credential, since a rank may connect many times.
    decoded: Mutex<HashMap<String, Result<String, String>>>,
}

impl RunKey {
    pub fn plain(base: &[u8]) -> Self {
        Self { base: base.into(), sealed: None }
    }

    /// Plain where MUNGE does not work for this process, as in most containers.
    pub fn with_munge(base: &[u8], timeout: Duration) -> Self {
        let seal = || {
            let (runner, secret) = (Runner::new(timeout), wire::random_text().ok()?);
            let credential = munge::seal(&runner, &secret).ok()?;
            let works = munge::unseal(&runner, &credential).is_ok_and(|it| it == secret);
            works.then(|| Sealed { secret, credential, timeout, decoded: Mutex::default() })
        };
        Self { base: base.into(), sealed: seal() }
    }

    /// Rank 0's credential, which is empty without MUNGE, and its key.
    pub fn as_rank_0(&self) -> (&str, Vec<u8>) {
        let (credential, secret) =
            self.sealed.as_ref().map_or(("", ""), |it| (&it.credential, &it.secret));
        (credential, [&self.base, secret.as_bytes()].concat())
    }

    /// Signs nothing but a rank's notice that it lacks the secret. Any user may be able to make that.
    pub fn without_secret(&self) -> Vec<u8> {
        [&self.base, &b" without the secret"[..]].concat()
    }

    /// The key of the rank 0 that greeted with `credential`.
    pub async fn as_another(&self, credential: String) -> Result<Vec<u8>, String> {
        let secret = match (&self.sealed, credential.is_empty()) {
            (None, true) => String::new(),
            (Some(sealed), false) => sealed.decode(credential).await?,
            (None, false) => return Err("it uses MUNGE, which does not work here".into()),
            (Some(_), true) => return Err("it has no MUNGE credential".into()),
        };
        Ok([&self.base, secret.as_bytes()].concat())
    }
}

impl Sealed {
    async fn decode(&self, credential: String) -> Result<String, String> {
        if let Some(known) = self.decoded.lock().get(&credential) {
            return known.clone();
        }
        let (runner, text) = (Runner::new(self.timeout), credential.clone());
        let secret = tokio::task::spawn_blocking(move || munge::unseal(&runner, &text)).await;
        let secret = secret.map_err(|error| error.to_string())?;
        let secret = secret.map_err(|fault| format!("its MUNGE credential is refused: {fault}"));
        let mut decoded = self.decoded.lock();
        if decoded.len() < REMEMBERED {
            decoded.insert(credential, secret.clone());
        }
        secret
    }
}
