//! A file for each command, with its arguments. Each returns a report and prints nothing, and none imports another.

pub mod activate;
pub mod backup;
pub mod bootstrap;
pub mod decrypt;
pub mod diff;
pub mod doctor;
pub mod encrypt;
pub mod gate;
pub mod guard;
pub mod history;
pub mod init;
pub mod list;
pub mod merge;
pub mod merge_driver;
pub mod migrate;
pub mod options;
pub mod rekey;
pub mod restore;
pub mod retire;
pub mod run;
pub mod status;
pub mod textconv;
pub mod unlock;
pub mod verify;
