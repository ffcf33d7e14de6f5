//! Basic authentication. bcrypt is slow on purpose, so one password at a time is checked outside
//! the event loop, and the results are cached.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Instant;

use axum::http::HeaderValue;
use base64::Engine;
use parking_lot::Mutex;
use ring::digest;

use crate::server::limiter::{Busy, Limiter};

const MAX_WAITING: usize = 16;
const MAX_REMEMBERED: usize = 128;
/// A wrong password is followed by a pause this many times as long as its check, so that
/// guessing takes at most a fifth of one core from the node's jobs.
const PAUSE_FACTOR: u32 = 4;

type Digest = [u8; digest::SHA256_OUTPUT_LEN];

pub struct Passwords {
    limiter: Limiter,
    checked: Arc<Mutex<Checked>>,
}

/// The digests of credentials that were checked. Right and wrong credentials are kept in separate
/// sets, so that guesses cannot evict the right ones.
#[derive(Default)]
struct Checked {
    right: BTreeSet<Digest>,
    wrong: BTreeSet<Digest>,
}

impl Checked {
    fn get(&self, key: &Digest) -> Option<bool> {
        self.right.contains(key).then_some(true).or(self.wrong.contains(key).then_some(false))
    }

    fn remember(&mut self, key: Digest, right: bool) {
        let set = if right { &mut self.right } else { &mut self.wrong };
        if set.len() >= MAX_REMEMBERED {
            set.pop_first();
        }
        set.insert(key);
    }
}

impl Passwords {
    pub fn new() -> Self {
        Self { limiter: Limiter::new(1, MAX_WAITING), checked: Arc::default() }
    }

    pub async fn verify(
        &self,
        users: &BTreeMap<String, String>,
        authorization: Option<&HeaderValue>,
    ) -> Result<bool, Busy> {
        let Some((name, password)) = authorization.and_then(credentials) else { return Ok(false) };
        // An unknown user's password is checked against another user's hash, so that the response
        // time does not reveal which names exist.
        let own_hash = users.get(&name);
        let Some(hash) = own_hash.or(users.values().next()).cloned() else { return Ok(false) };
        let exists = own_hash.is_some();

        let whole = [&[u8::from(exists)], hash.as_bytes(), name.as_bytes(), b":", &password];
        let mut key = Digest::default();
        key.copy_from_slice(digest::digest(&digest::SHA256, &whole.concat()).as_ref());
        if let Some(right) = self.checked.lock().get(&key) {
            return Ok(right);
        }

        let permit = self.limiter.enter().await?;
        if let Some(right) = self.checked.lock().get(&key) {
            return Ok(right);
        }
        let (checked, (answer, answered)) = (self.checked.clone(), tokio::sync::oneshot::channel());
        tokio::task::spawn_blocking(move || {
            let started = Instant::now();
            let right = bcrypt::verify(password, &hash).unwrap_or(false) && exists;
            checked.lock().remember(key, right);
            let _ = answer.send(right);
            if !right {
                std::thread::sleep(started.elapsed() * PAUSE_FACTOR);
            }
            drop(permit);
        });
        answered.await.map_err(|_| Busy)
    }
}

fn credentials(authorization: &HeaderValue) -> Option<(String, Vec<u8>)> {
    let (scheme, encoded) = authorization.to_str().ok()?.split_once(' ')?;
    let encoded = scheme.eq_ignore_ascii_case("basic").then_some(encoded.trim())?;
    let pair = base64::engine::general_purpose::STANDARD.decode(encoded).ok()?;
    let colon = pair.iter().position(|&byte| byte == b':')?;
    Some((str::from_utf8(&pair[..colon]).ok()?.into(), pair[colon + 1..].into()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn basic(pair: &str) -> HeaderValue {
        let encoded = base64::engine::general_purpose::STANDARD.encode(pair);
        format!("Basic {encoded}").try_into().unwrap()
    }

    fn user(name: &str, password: &str) -> BTreeMap<String, String> {
        [(name.into(), bcrypt::hash_with_salt(password, 4, [7; 16]).unwrap().to_string())].into()
    }

    #[tokio::test]
    async fn only_a_users_own_current_password_passes() {
        let (passwords, users) = (Passwords::new(), user("prom", "a:b"));
        let cases = [("prom:a:b", true), ("prom:a", false), ("other:a:b", false), ("prom", false)];
        for (pair, right) in cases.iter().chain(&cases) {
            assert_eq!(passwords.verify(&users, Some(&basic(pair))).await, Ok(*right), "{pair}");
        }
        assert_eq!(passwords.verify(&users, None).await, Ok(false));
        let old = basic("prom:a:b");
        assert_eq!(passwords.verify(&user("prom", "new"), Some(&old)).await, Ok(false));
        assert_eq!(passwords.verify(&user("renamed", "a:b"), Some(&old)).await, Ok(false));
    }

    #[tokio::test]
    async fn a_known_password_passes_while_hashing_is_overloaded() {
        let passwords = Passwords { limiter: Limiter::new(1, 0), checked: Arc::default() };
        let (users, right) = (user("prom", "secret"), basic("prom:secret"));
        assert_eq!(passwords.verify(&users, Some(&right)).await, Ok(true));
        let passwords = Passwords { limiter: Limiter::new(0, 0), ..passwords };
        assert_eq!(passwords.verify(&users, Some(&basic("prom:guess"))).await, Err(Busy));
        assert_eq!(passwords.verify(&users, Some(&right)).await, Ok(true));
    }
}
