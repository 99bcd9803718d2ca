//! A saved plan, which goes to the backend inside it whatever the folder's record says.

use std::io::Read;
use std::path::Path;

use prost::Message;

use super::BackendRecord;
use crate::fs;
use crate::hcl::BackendBlock;

/// The fields of the engines' `planfile.proto` that place a plan.
#[derive(Message)]
struct Plan {
    #[prost(message, optional, tag = "13")]
    backend: Option<Backend>,
}

#[derive(Message)]
struct Backend {
    #[prost(string, tag = "1")]
    kind: String,
    #[prost(message, optional, tag = "2")]
    config: Option<Packed>,
    #[prost(string, tag = "3")]
    workspace: String,
}

#[derive(Message)]
struct Packed {
    #[prost(bytes = "vec", tag = "1")]
    msgpack: Vec<u8>,
}

/// The backend and the workspace that a plan was made for, if the file is one.
pub(super) fn read(file: &Path) -> Option<(BackendBlock, String)> {
    let mut archive = zip::ZipArchive::new(fs::open(file).ok()??).ok()?;
    let (entry, mut bytes) = (archive.by_name("tfplan").ok()?, Vec::new());
    entry.take(fs::STATE_LIMIT).read_to_end(&mut bytes).ok()?;
    let backend = Plan::decode(&bytes[..]).ok()?.backend?;
    let mut block = BackendRecord::block(&backend.kind, serde_json::Map::new());
    if block.has_tier() {
        let config: Option<_> = rmp_serde::from_slice(&backend.config?.msgpack).ok()?;
        block = BackendRecord::block(&backend.kind, config.unwrap_or_default());
    }
    Some((block, backend.workspace))
}
