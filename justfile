set shell := ["bash", "-euo", "pipefail", "-c"]

# List the recipes
default:
    @just --list

# Run everything on loopback, with the quickstart applied
dev:
    cargo run -- dev examples/quickstart

# Run the tests, or those whose names hold FILTER
test *FILTER:
    cargo test --workspace {{ FILTER }}

# Run the whole end-to-end suite on the newest nats-server
test-newest-nats:
    PILLION_TEST_NEWEST_NATS=1 cargo test --workspace --test e2e

# Run what CI runs
ci:
    .ci/run

# Write the JSON Schemas, the AsyncAPI document and the generated manual pages
generate:
    PILLION_REGENERATE=1 cargo test --workspace --test contract generated

# Write the EC2 CPU table from AWS, with the usual AWS_* variables; --check only compares
[positional-arguments]
ec2-table *FLAGS:
    cargo run -p pillion-ec2-table -- --output services/node/src/ec2/cpus.tsv "$@"

# Run the benchmarks, or some of: latency, idle, scale, images
bench *NAMES:
    cargo build --release -p pillion-resolver -p pillion-bootstrap -p pillion-ingress -p pillion-csi -p pillion-node -p pillion-csi-dir
    cargo build --release -p pillion-tests --bin pillion-bench
    "${CARGO_TARGET_DIR:-target}/release/pillion-bench" {{ NAMES }}

# Install from Git and from packaged crates, and run the quickstart outside the checkout
check-install *FLAGS:
    tests/check-install {{ FLAGS }}
