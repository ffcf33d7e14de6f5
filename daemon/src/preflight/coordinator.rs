//! Rank 0's record of each rank: its order, its answer, and when it was last heard from.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout};

use super::wire::{Answer, Call, Ending, Hello, News, Order, Welcome};
use crate::preflight::campaign::Absence;

/// How often silence is looked for.
const WATCH: Duration = Duration::from_millis(100);
const MAX_PULSE: Duration = Duration::from_secs(5);

/// How a rank's first connection came about.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Arrival {
    #[default]
    FromThisHost,
    FromAnotherHost,
    /// Rank 0 connected to it.
    CalledBack,
}

struct Seat {
    process: Option<u64>,
    arrival: Option<Arrival>,
    /// Another user can claim this, so it matters only if the rank never comes.
    lacks_secret: bool,
    heard: Instant,
    /// Of its latest order, which is kept until it has said that it has it.
    number: u32,
    order: Option<Order>,
    is_awaited: bool,
    answer: Option<Answer>,
    absence: Option<Absence>,
}

struct State {
    seats: Vec<Seat>,
    awaited: usize,
    ending: Option<Ending>,
    has_met_a_stranger: bool,
}

pub struct Hub {
    state: Mutex<State>,
    /// By rank.
    news: Vec<Notify>,
    settled: Notify,
    pub patience: Duration,
}

/// How long either side stays quiet at most.
pub fn pulse(patience: Duration) -> Duration {
    (patience / 4).min(MAX_PULSE)
}

impl State {
    fn set_awaited(&mut self, rank: usize, is_awaited: bool) {
        let seat = &mut self.seats[rank];
        let is_awaited = is_awaited && seat.absence.is_none();
        self.awaited = self.awaited + usize::from(is_awaited) - usize::from(seat.is_awaited);
        seat.is_awaited = is_awaited;
    }
}

impl Hub {
    pub fn new(ranks: u32, patience: Duration) -> Self {
        let seat = |_| Seat {
            process: None,
            arrival: None,
            lacks_secret: false,
            heard: Instant::now(),
            number: 0,
            order: None,
            is_awaited: false,
            answer: None,
            absence: None,
        };
        Self {
            state: Mutex::new(State {
                seats: (0..ranks).map(seat).collect(),
                awaited: 0,
                ending: None,
                has_met_a_stranger: false,
            }),
            news: (0..ranks).map(|_| Notify::new()).collect(),
            settled: Notify::new(),
            patience,
        }
    }

    pub const fn ranks(&self) -> u32 {
        self.news.len() as u32
    }

    pub fn pulse(&self) -> Duration {
        pulse(self.patience)
    }

    pub fn awaited(&self) -> usize {
        self.state.lock().awaited
    }

    pub fn admit(&self, Hello { rank, process }: Hello, arrival: Arrival) -> Welcome {
        let mut state = self.state.lock();
        let refusal = match state.seats.get_mut(rank as usize) {
            None => format!("the run has only {} ranks", self.ranks()),
            Some(seat) if seat.absence.is_some() => "the run has gone on without it".into(),
            Some(seat) if seat.process.is_some_and(|first| first != process) => {
                "another process has that rank".into()
            }
            Some(seat) => {
                (seat.process, seat.heard) = (Some(process), Instant::now());
                seat.arrival.get_or_insert(arrival);
                return Welcome::Admitted { pulse_ms: self.pulse().as_millis() as u32 };
            }
        };
        Welcome::Refused(refusal)
    }

    pub fn arrival(&self, rank: u32) -> Option<Arrival> {
        self.state.lock().seats[rank as usize].arrival
    }

    pub fn note_lack_of_secret(&self, rank: u32) {
        if let Some(seat) = self.state.lock().seats.get_mut(rank as usize) {
            seat.lacks_secret = true;
        }
    }

    pub fn lacks_secret(&self, rank: u32) -> bool {
        self.state.lock().seats[rank as usize].lacks_secret
    }

    /// Something that is not of this run has connected from another host, so the port is open.
    pub fn meet_a_stranger(&self) {
        self.state.lock().has_met_a_stranger = true;
    }

    pub fn has_met_a_stranger(&self) -> bool {
        self.state.lock().has_met_a_stranger
    }

    /// Takes in an admitted rank's call. With `may_hold`, an idle rank waits here for news.
    pub async fn call(&self, rank: u32, call: Call, may_hold: bool) -> News {
        let rank = rank as usize;
        self.change(|state| {
            let seat = &mut state.seats[rank];
            if call.order == seat.number {
                seat.order = None;
                if seat.is_awaited && state.ending.is_none() && call.answer.is_some() {
                    seat.answer = call.answer;
                    state.set_awaited(rank, false);
                }
            }
        });
        let until = Instant::now() + self.pulse();
        loop {
            let (news, is_working) = self.news_for(rank);
            if news != News::Nothing || is_working || !may_hold || Instant::now() >= until {
                return news;
            }
            let _ = tokio::time::timeout_at(until, self.news[rank].notified()).await;
        }
    }

    fn news_for(&self, rank: usize) -> (News, bool) {
        let mut state = self.state.lock();
        let ending = state.ending;
        let seat = &mut state.seats[rank];
        seat.heard = Instant::now();
        let order = || Some(News::Order(seat.number, seat.order.clone()?));
        (ending.map(News::End).or_else(order).unwrap_or(News::Nothing), seat.is_awaited)
    }

    fn change(&self, change: impl FnOnce(&mut State)) {
        let mut state = self.state.lock();
        change(&mut state);
        if state.awaited == 0 {
            self.settled.notify_one();
        }
    }

    /// The rank has been told of the end, or has hung up before it.
    pub fn part_with(&self, rank: u32) {
        self.change(|state| {
            if state.ending.is_none() {
                state.seats[rank as usize].absence.get_or_insert(Absence::Ended);
            }
            state.set_awaited(rank as usize, false);
        });
    }

    pub fn post(&self, rank: u32, order: Order) {
        let mut state = self.state.lock();
        let seat = &mut state.seats[rank as usize];
        (seat.number, seat.order, seat.answer) = (seat.number + 1, Some(order), None);
        state.set_awaited(rank as usize, true);
        self.news[rank as usize].notify_one();
    }

    /// Waits until each rank with an order has answered, or has been given up.
    pub async fn settle(&self) {
        while self.awaited() > 0 {
            if timeout(WATCH, self.settled.notified()).await.is_err() {
                self.give_up_the_silent(self.patience);
            }
        }
    }

    pub fn give_up_the_silent(&self, patience: Duration) {
        let (mut state, now) = (self.state.lock(), Instant::now());
        // Rank 0 is this process.
        for rank in 1..state.seats.len() {
            let seat = &mut state.seats[rank];
            if seat.absence.is_none() && now.duration_since(seat.heard) >= patience {
                let absence =
                    if seat.process.is_some() { Absence::Silent } else { Absence::NeverCame };
                seat.absence = Some(absence(patience));
                state.set_awaited(rank, false);
            }
        }
    }

    pub fn take_answer(&self, rank: u32) -> Option<Answer> {
        self.state.lock().seats[rank as usize].answer.take()
    }

    pub fn absence(&self, rank: u32) -> Option<Absence> {
        self.state.lock().seats[rank as usize].absence
    }

    /// Waits until each of the other ranks that came has been told.
    pub async fn end(&self, ending: Ending) {
        self.change(|state| {
            state.ending = Some(ending);
            for (rank, news) in self.news.iter().enumerate() {
                state.set_awaited(rank, rank > 0 && state.seats[rank].process.is_some());
                news.notify_one();
            }
        });
        self.settle().await;
    }
}
