set shell := ["bash", "-euo", "pipefail", "-c"]

triple := `rustc --print host-tuple`
target := absolute_path(env("CARGO_TARGET_DIR", "target"))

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

# Run 1,000 seeded claims and releases under faults; it needs root
csi-storm CYCLES="1000" SEED="1":
    PILLION_STORM_CYCLES={{ CYCLES }} PILLION_STORM_SEED={{ SEED }} cargo test --workspace --test e2e storm:: -- --nocapture

# Check the model of a volume with more faults in each run than CI allows it
model FAULTS="2":
    PILLION_MODEL_FAULTS={{ FAULTS }} cargo test --profile bench-driver -p pillion-csi --lib model:: -- --nocapture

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

# Build static release binaries, of these packages or of all, into target/<triple>/release
build *PACKAGES="pillion pillion-resolver pillion-bootstrap pillion-ingress pillion-csi pillion-node pillion-csi-dir":
    RUSTFLAGS="-C target-feature=+crt-static" cargo build --release --target {{ triple }} {{ prepend("--package=", PACKAGES) }}

# Run the benchmarks, or some of: latency, idle, scale, images, bootstrap, reasons, init, csi, ingress, fleet
bench *NAMES: build
    cargo build --profile bench-driver -p pillion-tests --bins
    PILLION_BENCH_PROGRAMS={{ target }}/{{ triple }}/release {{ target }}/bench-driver/pillion-bench {{ NAMES }}

# Install from Git and from packaged crates, and run the quickstart outside the checkout
check-install *FLAGS:
    tests/check-install {{ FLAGS }}
