//! Feeds systemd's watchdog from the event loop, as long as the cycle makes progress. So systemd
//! restarts the service if either the event loop or the cycle gets stuck.

use std::io;

use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, timerfd_create,
    timerfd_settime,
};
use sd_notify::NotifyState;
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;

use super::worker::Worker;

/// Returns at once if systemd has not enabled the watchdog.
pub async fn feed(worker: &Worker) -> io::Result<()> {
    let Some(timeout) = sd_notify::watchdog_enabled() else { return Ok(()) };
    // A timerfd wakes the process once a period; tokio's timer wheel would do so up to three times.
    let flags = TimerfdFlags::NONBLOCK | TimerfdFlags::CLOEXEC;
    let timer = timerfd_create(TimerfdClockId::Monotonic, flags)?;
    let period = Timespec::try_from(timeout / 2).map_err(io::Error::other)?;
    let schedule = Itimerspec { it_interval: period, it_value: period };
    timerfd_settime(&timer, TimerfdTimerFlags::empty(), &schedule)?;
    let mut ticks = pipe::Receiver::from_owned_fd_unchecked(timer)?;
    loop {
        ticks.read_exact(&mut [0; 8]).await?;
        if worker.is_alive() {
            let _ = sd_notify::notify(&[NotifyState::Watchdog]);
        } else {
            log::error!("the cycle is stuck; leaving the watchdog to restart the service");
        }
    }
}
