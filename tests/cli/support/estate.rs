//! Generated states, shaped like those of a real monorepo of 105 stacks: a median of 129 kB and 590 values, the
//! largest 823 kB; 86% strings, 9% numbers and 5% booleans; strings of 6 bytes at the median and 700 at the 99th centile.

use fastrand::Rng;
use serde_json::{Map, Value, json};

const WORDS: [&str; 12] = [
    "name",
    "metadata",
    "labels",
    "annotations",
    "container",
    "resources",
    "selector",
    "volume_mount",
    "spec",
    "image_pull_policy",
    "port",
    "security_context",
];

fn leaf(rng: &mut Rng) -> Value {
    let length = match rng.u32(..1000) {
        0..90 => return json!(rng.u32(..70_000)),
        90..140 => return json!(rng.bool()),
        140..600 => rng.usize(3..8),
        600..910 => rng.usize(8..35),
        910..990 => rng.usize(35..200),
        990..999 => rng.usize(700..2500),
        _ => rng.usize(2500..20_000),
    };
    let mut text = String::new();
    while text.len() < length {
        match rng.u8(..4) {
            0 => text.extend((0..8).map(|_| rng.alphanumeric())),
            1 if length > 200 => text.push_str(["\n  ", "\": \"", " <", " && "][rng.usize(..4)]),
            _ => text.push_str(WORDS[rng.usize(..12)]),
        }
    }
    json!(text[..length])
}

/// A block of a provider's schema, most of whose attributes are unset.
fn block(rng: &mut Rng, values: &mut usize, depth: usize) -> Value {
    let mut block = Map::new();
    for index in 0..rng.usize(6..16) {
        let value = match rng.u8(..20) {
            0..3 if *values > 0 && depth < 8 => json!([block_or_stop(rng, values, depth + 1)]),
            3..10 if *values > 0 => {
                *values -= 1;
                leaf(rng)
            }
            10..13 => json!([]),
            13..16 => json!(""),
            _ => Value::Null,
        };
        block.insert(format!("{}_{index}", WORDS[rng.usize(..12)]), value);
    }
    block.into()
}

fn block_or_stop(rng: &mut Rng, values: &mut usize, depth: usize) -> Value {
    if rng.usize(..10) < depth {
        json!({})
    } else {
        block(rng, values, depth)
    }
}

/// A state with about this many values, laid out as Terraform does. With `instances`, they are all in one resource.
pub fn state(rng: &mut Rng, values: usize, instances: Option<usize>) -> String {
    let (mut left, mut resources) = (values, Vec::new());
    while left > 0 {
        let mut instance = |index: usize| {
            let mut budget = instances
                .map_or(rng.usize(10..80), |count| values / count)
                .min(left);
            let before = budget;
            let attributes = block(rng, &mut budget, 0);
            left = left.saturating_sub(before - budget + 2);
            json!({"index_key": index, "schema_version": 0, "attributes": attributes, "sensitive_attributes": []})
        };
        let all: Vec<_> = (0..instances.unwrap_or(1)).map(&mut instance).collect();
        let (name, provider) = (
            format!("r{}", resources.len()),
            "provider[\"registry.example/hashicorp/kubernetes\"]",
        );
        resources.push(json!({"mode": "managed", "type": "kubernetes_manifest", "name": name, "provider": provider, "instances": all}));
        left = if instances.is_some() {
            0
        } else {
            left.saturating_sub(4)
        };
    }
    let lineage = format!(
        "{:08x}-0000-4000-8000-{:012x}",
        rng.u32(..),
        rng.u64(..1 << 48)
    );
    let state = json!({"version": 4, "terraform_version": "1.11.5", "serial": 10, "lineage": lineage, "outputs": {}, "resources": resources});
    serde_json::to_string_pretty(&state)
        .unwrap()
        .replace('<', "\\u003c")
        .replace('&', "\\u0026")
        + "\n"
}

/// The number of values in each of `count` states, from the smallest to the largest.
pub fn sizes(count: usize) -> Vec<usize> {
    let curve = [
        (0.0, 30.0),
        (0.5, 590.0),
        (0.9, 1600.0),
        (0.99, 3000.0),
        (1.0, 6340.0),
    ];
    let size = |index: usize| {
        let at = (index % 105) as f64 / 104.0;
        let pair = curve.windows(2).find(|pair| at <= pair[1].0).unwrap();
        (pair[0].1 + (pair[1].1 - pair[0].1) * (at - pair[0].0) / (pair[1].0 - pair[0].0)) as usize
    };
    (0..count).map(size).collect()
}
