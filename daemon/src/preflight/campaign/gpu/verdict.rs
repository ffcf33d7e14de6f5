//! What the tries on one GPU have shown.

use rdma_health_probes::gpu::{Obstacle, ObstacleKind};
use rdma_health_probes::verbs::traffic::gpu::{Refusal, Registration, Setback, Way};

use super::GpuAttempt;

/// The most characters that are kept of a text from another rank.
const MAX_TEXT: usize = 300;

#[derive(Clone, Debug, PartialEq)]
pub enum Verdict {
    /// `lost` says how an earlier try failed to get the bytes into the GPU.
    Passed {
        registration: Registration,
        lost: Option<String>,
    },
    Unregistered(Registration),
    /// The request for GPU memory failed once. A lossy link could have done that by chance.
    LostOnce(String),
    LostTwice(Way, String),
    WrongBytes(Way),
    /// The link or the source failed before GPU memory was tried.
    NoLink(String),
    Hindered(Obstacle),
    NotCapable,
    NoPort,
}

fn cut(text: &mut String) {
    *text = text.chars().take(MAX_TEXT).collect();
}

pub fn bounded(mut obstacle: Obstacle) -> Obstacle {
    cut(&mut obstacle.detail);
    obstacle
}

impl Verdict {
    pub fn of(attempt: GpuAttempt, earlier: Option<Self>) -> Self {
        let GpuAttempt { obstacles: [of_gpu, of_source], registration, mut setback } = attempt;
        let mut registration = match (of_gpu, registration) {
            (Some(obstacle), _) => return Self::Hindered(bounded(obstacle)),
            (None, None) => {
                return Self::Hindered(ObstacleKind::Other.because("it was not opened"));
            }
            (None, Some(registration)) => registration,
        };
        for refusal in [&mut registration.dma_buf, &mut registration.peer_memory] {
            if let Some(Refusal::Failed(text) | Refusal::NoRoom(text)) = refusal {
                cut(text);
            }
        }
        if let Some(Setback::Link(text) | Setback::Request(text)) = &mut setback {
            cut(text);
        }
        let Some(way) = registration.way else { return Self::Unregistered(registration) };
        let lost = if let Some(Self::LostOnce(why)) = earlier { Some(why) } else { None };
        match (of_source, setback) {
            (Some(obstacle), _) => {
                Self::NoLink(format!("the peer could not take part: {}", bounded(obstacle).detail))
            }
            (None, Some(Setback::Link(why))) => Self::NoLink(why),
            (None, Some(Setback::Request(why))) if lost.is_some() => Self::LostTwice(way, why),
            (None, Some(Setback::Request(why))) => Self::LostOnce(why),
            (None, Some(Setback::WrongBytes)) => Self::WrongBytes(way),
            (None, None) => Self::Passed { registration, lost },
        }
    }

    pub const fn deserves_retry(&self) -> bool {
        matches!(self, Self::LostOnce(_) | Self::NoLink(_))
    }

    pub const fn way(&self) -> Option<Way> {
        match self {
            Self::Passed { registration, .. } => registration.way,
            Self::LostTwice(way, _) | Self::WrongBytes(way) => Some(*way),
            _ => None,
        }
    }
}
