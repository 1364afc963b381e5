//! Following the bus through disconnects, losses and rewinds.

use clap::Parser;
use pillion_bus::fake::Backup;
use pillion_runtime::NodeArgs;
use pillion_schemas::{Reason, State, Status};
use serde_json::json;
use tokio::time::sleep;

use crate::harness::{HOUR, run, until};

fn is_rewound(status: &Status) -> bool {
    status.reason == Some(Reason::Rewound.into())
}

#[test]
fn what_was_sent_during_a_disconnect_is_read_after_it() {
    run(async |h| {
        let replica = h.start("a");
        h.settle("desk", "red").await;
        replica.connection.disconnect();
        h.send("desk", json!({"deleted": true})).await;
        h.set("door", "blue").await;
        sleep(HOUR).await;
        assert_eq!(h.world().steps.len(), 1);

        replica.connection.reconnect();
        h.in_state("desk", State::Deleted).await;
        h.in_state("door", State::Ready).await;
    });
}

#[test]
fn after_a_loss_of_all_data_the_records_and_statuses_are_written_back() {
    run(async |h| {
        let _replica = h.start("a");
        let before = h.settle("desk", "red").await;
        h.server.restore(Backup::default());
        assert_eq!(h.in_state("desk", State::Ready).await, before);
        assert!(h.has_record("desk").await);
        assert!(h.settle("desk", "blue").await.generation > before.generation);
    });
}

#[test]
fn after_a_rewind_the_newer_spec_stays_in_force_and_a_reused_sequence_is_a_new_message() {
    run(async |h| {
        let _replica = h.start("a");
        h.settle("desk", "red").await;
        let backup = h.server.backup();
        let lost = h.settle("desk", "green").await;
        h.server.restore(backup);
        assert_eq!(h.status_where("desk", is_rewound).await.enforced.unwrap().generation, lost.generation);
        sleep(HOUR).await;
        assert_eq!(h.colour("desk").unwrap(), "green");

        assert_eq!(h.settle("desk", "blue").await.generation, lost.generation);
        assert_eq!(h.colour("desk").unwrap(), "blue");
    });
}

#[test]
fn a_rewind_does_not_bring_a_deleted_resource_back() {
    run(async |h| {
        let _replica = h.start("a");
        h.settle("desk", "red").await;
        let backup = h.server.backup();
        h.send("desk", json!({"deleted": true})).await;
        h.in_state("desk", State::Deleted).await;
        h.server.restore(backup);
        h.status_where("desk", is_rewound).await;
        sleep(HOUR).await;
        assert_eq!(h.colour("desk"), None);
    });
}

#[test]
fn a_node_repairs_from_its_state_directory_while_nats_is_away() {
    #[derive(Parser)]
    struct Flags {
        #[command(flatten)]
        node: NodeArgs,
    }
    let directory = tempfile::tempdir().unwrap();
    let flags = Flags::parse_from(["lamps", "--node=hall", "--state-dir", directory.path().to_str().unwrap()]);
    run(async |h| {
        let replica = h.start_with("a", |runtime| runtime.node_manager(&flags.node).unwrap());
        h.settle("desk", "red").await;
        assert!(!h.has_record("desk").await);
        replica.connection.disconnect();
        h.world().colours.clear();
        until(async || h.colour("desk").is_some()).await;
    });
}
