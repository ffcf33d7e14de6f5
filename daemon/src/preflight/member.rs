//! What every rank does, rank 0 too: it carries out orders until it is told the run's status.

use std::pin::pin;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};

use super::client::Parting;
use super::coordinator::Hub;
use super::wire::{Answer, Call, Ending, News, Order, Reply};

pub trait Line {
    /// How often to call while an order is being carried out.
    fn pulse(&self) -> Duration;
    async fn call(&mut self, call: Call) -> Result<Reply, Parting>;
}

/// Rank 0's line to itself.
impl Line for &Hub {
    fn pulse(&self) -> Duration {
        Hub::pulse(self)
    }

    async fn call(&mut self, call: Call) -> Result<Reply, Parting> {
        Ok(Reply { news: Hub::call(self, 0, call, true).await, call_again_ms: None })
    }
}

pub async fn obey(
    mut line: impl Line,
    mut carry_out: impl AsyncFnMut(Order) -> Answer,
) -> Result<Ending, Parting> {
    let (mut call, mut idle_since) = (Call::default(), Instant::now());
    loop {
        let order = call.order;
        let Reply { news, call_again_ms } = line.call(call).await?;
        call = match news {
            News::End(ending) => return Ok(ending),
            News::Nothing => {
                if let Some(least) = call_again_ms.map(u64::from).map(Duration::from_millis) {
                    // The pauses grow, so that a long wait costs rank 0 few calls.
                    sleep((idle_since.elapsed() / 2).min(line.pulse()).max(least)).await;
                }
                Call { order, answer: None }
            }
            News::Order(order, what) => {
                let mut work = pin!(carry_out(what));
                loop {
                    if let Ok(answer) = timeout(line.pulse(), &mut work).await {
                        idle_since = Instant::now();
                        break Call { order, answer: Some(answer) };
                    }
                    if let News::End(ending) = line.call(Call { order, answer: None }).await?.news {
                        return Ok(ending);
                    }
                }
            }
        };
    }
}
