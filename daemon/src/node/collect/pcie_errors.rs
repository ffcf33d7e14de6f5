//! Counts the PCIe errors of each rail's card, and of the bridges above it.

use std::collections::BTreeMap;

use rdma_health_probes::pci;

use super::TimedReader;
use super::rises::Rises;
use crate::node::facts::Hardware;
use crate::node::facts::reading::Partial;
use crate::node::facts::setup::PcieErrors;

/// The last total of each counter and its rises, by PCI address and counter.
#[derive(Default)]
pub struct PcieCounters(BTreeMap<(String, &'static str), (u64, Rises)>);

impl PcieCounters {
    /// Returns the counters that are not zero. `now` and `window` are in seconds.
    pub fn count(
        &mut self,
        reader: &mut TimedReader,
        hardware: &Hardware,
        now: u64,
        window: u64,
    ) -> Partial<Vec<PcieErrors>> {
        let (mut totals, mut gap) = (BTreeMap::<_, (u64, Vec<String>)>::new(), None);
        for device in hardware.usable().filter(|it| it.sysfs.pci.is_some()) {
            let name = device.name().to_owned();
            let read = move |roots: &rdma_health_probes::Roots| pci::errors(&roots.sysfs, &name);
            let read = Partial::from(reader.sources().read_part("aer", device.name(), read));
            gap = gap.or(read.gap);
            for (key, total) in read.known {
                totals.entry(key).or_insert((total, Vec::new())).1.push(device.name().into());
            }
        }
        // After a failed read, the next total is compared with the last one that was read.
        self.0.retain(|key, _| gap.is_some() || totals.contains_key(key));
        let counted = totals.into_iter().map(|(key, (total, devices))| {
            let is_first = !self.0.contains_key(&key);
            let (last, rises) = self.0.entry(key.clone()).or_insert((total, Rises::default()));
            // A counter that has fallen was reset, and has no rise.
            if total > *last {
                rises.add(total - *last, now, window);
            }
            *last = total;
            let recent = (!is_first).then(|| rises.within(now, window));
            PcieErrors { address: key.0, counter: key.1, devices, total, recent }
        });
        Partial { known: counted.filter(|it| it.total > 0).collect(), gap }
    }
}
