//! The notices that wait for the next cycle. Users' notices have a quota, and only one that brings
//! news makes a cycle run early.

use std::collections::BTreeSet;

use tokio::sync::oneshot;

use super::limiter::Busy;
use crate::node::facts::marks::Marks;
use crate::node::state::marks::change::Delivery;
use crate::report::notice::Notice;
use crate::report::rail::Rail;
use crate::report::{Code, FindingCode};

/// How many notices without news can wait: of one user, and of all users.
const MAX_OF_A_USER: usize = 8;
const MAX_OF_ALL_USERS: usize = 64;
const MAX_TRUSTED: usize = 64;

/// A port and a code.
type Suspicion = (String, u32, FindingCode);

#[derive(Default)]
pub struct Inbox {
    pub deliveries: Vec<Delivery>,
    /// The senders who wait to hear that their notices are in the report.
    pub awaited: Vec<oneshot::Sender<()>>,
    /// The new suspicions among `deliveries`. There can be only one for each rail and code.
    suspicions: BTreeSet<Suspicion>,
}

impl Inbox {
    /// Takes a notice. If it changes the report, returns what ends when the report has changed.
    pub fn add(
        &mut self,
        delivery: Delivery,
        marks: &Marks,
        rails: &[Rail],
    ) -> Result<Option<oneshot::Receiver<()>>, Busy> {
        let waiting = || self.deliveries.iter().filter(|it| it.is_trusted == delivery.is_trusted);
        let is_full = match delivery.is_trusted {
            true => waiting().count() >= MAX_TRUSTED,
            false => {
                waiting().count() >= MAX_OF_ALL_USERS
                    || waiting().filter(|it| it.uid == delivery.uid).count() >= MAX_OF_A_USER
            }
        };
        let known = self.suspicions.len();
        self.suspicions.extend(new_suspicions(&delivery.notice, marks, rails));
        let suspects_more = self.suspicions.len() > known;
        if is_full && !suspects_more {
            return Err(Busy);
        }
        let is_news = suspects_more || (delivery.is_trusted && may_change(&delivery.notice, marks));
        self.deliveries.push(delivery);
        Ok(is_news.then(|| {
            let (sender, receiver) = oneshot::channel();
            self.awaited.push(sender);
            receiver
        }))
    }
}

fn new_suspicions(notice: &Notice, marks: &Marks, rails: &[Rail]) -> Vec<Suspicion> {
    let Notice::Run(outcome) = notice else { return Vec::new() };
    let mut new = Vec::new();
    for port in &outcome.ports {
        let place = (&port.device, port.port);
        let blames = marks.blames.iter().filter(|it| (&it.device, it.port) == place);
        let is_new = |code: &Code| {
            port.faults.iter().any(|it| it == code) && !blames.clone().any(|it| it.code == *code)
        };
        if rails.iter().any(|rail| (&rail.device, rail.port) == place) {
            let codes = Code::of_blame().filter(is_new);
            new.extend(codes.map(|code| (port.device.clone(), port.port, code.into())));
        }
    }
    new
}

fn may_change(notice: &Notice, marks: &Marks) -> bool {
    match notice {
        Notice::Run(_) => !marks.blames.is_empty(),
        Notice::Drain { launcher, codes } => {
            marks.drains.get(launcher).map_or(&[][..], Vec::as_slice) != codes
        }
        Notice::Mute { .. } | Notice::EndMute | Notice::ForgetBlame => true,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::report::notice::{PortOutcome, RunOutcome};

    fn run(uid: u32, device: &str, faults: &[Code]) -> Delivery {
        let faults = faults.iter().map(|&code| code.into()).collect();
        let port = PortOutcome { device: device.into(), port: 1, faults, ..PortOutcome::default() };
        let notice = Notice::Run(RunOutcome { ports: vec![port], ..RunOutcome::default() });
        Delivery { notice, uid, is_trusted: uid == 0 }
    }

    #[test]
    fn a_flood_fills_only_its_senders_quota_and_keeps_out_no_news() {
        let rails = [Rail { device: "mlx5_0".into(), port: 1, ..Rail::default() }];
        let mut inbox = Inbox::default();
        let mut add =
            |delivery| inbox.add(delivery, &Marks::default(), &rails).map(|it| it.is_some());
        let answers = Vec::from_iter((0..5000).map(|number| match number % 3 {
            0 => add(run(1000, "mlx5_0", &[Code::PathDead])),
            1 => add(run(1000, &format!("made up {number}"), &[Code::PathDead])),
            _ => add(run(1000, "mlx5_0", &[Code::MemlockLow])),
        }));
        assert_eq!(answers.iter().filter(|it| **it == Ok(true)).count(), 1, "early cycles");
        assert_eq!(answers.iter().filter(|it| it.is_ok()).count(), MAX_OF_A_USER);
        assert_eq!(add(run(1001, "mlx5_0", &[])), Ok(false));

        (2000..3000).for_each(|uid| drop(add(run(uid, "mlx5_0", &[]))));
        assert_eq!(add(run(4000, "mlx5_0", &[])), Err(Busy));
        assert_eq!(add(run(4000, "mlx5_0", &[Code::PathMtu])), Ok(true));
        assert_eq!(add(run(0, "mlx5_0", &[])), Ok(false));
        assert_eq!(inbox.deliveries.len(), MAX_OF_ALL_USERS + 2);
    }
}
