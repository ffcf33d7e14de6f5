//! What identifies the card behind a port.

use rdma_health_probes::devices::Device;
use serde::{Deserialize, Deserializer, Serialize};

const MAX_LABEL_CHARS: usize = 48;

/// Each label is `None` if the driver gives none, and is cut short whichever rank it comes from.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Card {
    #[serde(deserialize_with = "read_label")]
    pub model: Option<String>,
    #[serde(deserialize_with = "read_label")]
    pub board_id: Option<String>,
    #[serde(deserialize_with = "read_label")]
    pub firmware: Option<String>,
    #[serde(deserialize_with = "read_label")]
    pub node_guid: Option<String>,
}

impl Card {
    pub fn of(device: &Device) -> Self {
        let software = device.driver.as_deref().filter(|_| device.is_software());
        Self {
            model: software.or(device.model.as_deref()).map(label),
            board_id: device.board_id.as_deref().map(label),
            firmware: device.firmware.as_deref().map(label),
            node_guid: device.node_guid.as_deref().map(label),
        }
    }
}

fn label(text: &str) -> String {
    text.chars().take(MAX_LABEL_CHARS).collect()
}

fn read_label<'de, D: Deserializer<'de>>(input: D) -> Result<Option<String>, D::Error> {
    Ok(Option::<String>::deserialize(input)?.as_deref().map(label))
}

#[test]
fn a_long_label_from_another_rank_is_cut() {
    let card: Card = serde_json::from_value(serde_json::json!({"model": "é".repeat(999)})).unwrap();
    assert_eq!(card, Card { model: Some("é".repeat(MAX_LABEL_CHARS)), ..Card::default() });
}
