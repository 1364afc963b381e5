set shell := ["bash", "-euo", "pipefail", "-c"]

triple := `rustc --print host-tuple`
target := absolute_path(env("CARGO_TARGET_DIR", "target"))
arm64 := target / "aarch64-unknown-linux-gnu/dist"
# Cargo keeps the build scripts of the `dist` profile in target/dist.
download := target / "download"
programs := "pillion pillion-resolver pillion-bootstrap pillion-ingress pillion-csi pillion-node pillion-nomad pillion-monitor pillion-rollout pillion-workload pillion-csi-dir pillion-health"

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

# Run the whole end-to-end suite on another Consul
test-consul PROGRAM:
    PILLION_CONSUL={{ quote(PROGRAM) }} cargo test --workspace --test e2e

# Go from one seeded set of config entries to another, with kills, on that Consul and on the planner's model
entry-sets PROGRAM COUNT="100":
    PILLION_TEST_SEEDS={{ COUNT }}0 cargo test --workspace --lib order::
    PILLION_TEST_SEEDS={{ COUNT }} PILLION_CONSUL={{ quote(PROGRAM) }} cargo test --workspace --test e2e entries::order::any_set

# Run 1,000 seeded claims and releases under faults; it needs root
csi-storm CYCLES="1000" SEED="1":
    PILLION_STORM_CYCLES={{ CYCLES }} PILLION_STORM_SEED={{ SEED }} cargo test --workspace --test e2e storm:: -- --nocapture

# Rewind NATS to earlier copies, five times for each seed, with every kind in use; it needs root
rewinds COUNT="200" SEED="1":
    PILLION_REWINDS={{ COUNT }} PILLION_REWINDS_SEED={{ SEED }} cargo test --workspace --test e2e lost::rewinds -- --nocapture

# Replace and revoke the tokens of relayed Envoys this many times, under steady requests
rotations COUNT="100":
    PILLION_ROTATIONS={{ COUNT }} cargo test --workspace --test e2e relay::

# Kill each service at every one of its steps in turn, where CI takes some; it needs root
kills:
    PILLION_KILL_STRIDE=1 cargo test --workspace --test e2e kill

# Run the tests that need the images, with a short round of faults, on debug builds; it needs root
test-containers:
    tests/in-containers

# Run the pod on a real API server and kubelet, with a Consul of 1.10 or newer; it needs root
test-kubernetes CONSUL: (build "pillion" "pillion-bootstrap" "pillion-health")
    tests/kubernetes/run {{ target }}/{{ triple }}/dist {{ quote(CONSUL) }}

# Run the fault suite on the images, within their usual limits; it needs root
chaos FAULTS="528" SEED="1": (images "chaos")
    PILLION_TAG=chaos PILLION_CHAOS_FAULTS={{ FAULTS }} PILLION_CHAOS_SEED={{ SEED }} cargo test --workspace --test e2e -- --ignored --nocapture chaos::

# Simulate a million faults; see --help
[positional-arguments]
simulate *FLAGS:
    cargo run --profile sim -p pillion-sim -- "$@"

# Plant ten bugs in a copy of the code, and have the simulation find each
plant-bugs:
    sim/plant-bugs

# Save what a release stores into tests/fixtures, by running its programs; it needs root
fixtures COMMIT:
    old=$(tests/build-release {{ quote(COMMIT) }}); PILLION_OLD_PROGRAM=$old PILLION_RELEASE=$(git rev-parse --short=7 {{ quote(COMMIT + "^{commit}") }}) cargo test --workspace --test e2e -- --ignored upgrade::fixtures::make

# Upgrade from a release's running programs, with old and new side by side; it needs root
upgrade COMMIT:
    old=$(tests/build-release {{ quote(COMMIT) }}); PILLION_OLD_PROGRAM=$old cargo test --workspace --test e2e -- --ignored --nocapture upgrade::live::

# Check the model of a volume with more faults in each run than CI allows it
model FAULTS="2":
    PILLION_MODEL_FAULTS={{ FAULTS }} cargo test --profile bench-driver -p pillion-csi --lib model:: -- --nocapture

# Fuzz each parser, or some of those that docs/testing.md lists
fuzz SECONDS="60" *TARGETS:
    fuzz/run {{ SECONDS }} {{ TARGETS }}

# Run what CI runs
ci:
    .ci/run

# Write the JSON Schemas, the AsyncAPI document and the generated manual pages
generate:
    PILLION_REGENERATE=1 cargo test --workspace --test contract generated

# Take the README's picture of the monitor's page; it needs Chromium
picture:
    cargo test --workspace --test e2e -- --ignored page::picture

# Write the EC2 CPU table from AWS, with the usual AWS_* variables; --check only compares
[positional-arguments]
ec2-table *FLAGS:
    cargo run -p pillion-ec2-table -- --output services/node/src/ec2/cpus.tsv "$@"

# Build the static binaries that ship, of these packages or of all, into target/<triple>/dist
build *PACKAGES=programs:
    RUSTFLAGS="-C target-feature=+crt-static" cargo build --profile dist --target {{ triple }} $(printf -- '--package=%s ' {{ PACKAGES }})

# Build the images, as pillion-<service>:TAG, and check their sizes
images TAG="latest": build
    deploy/images/build {{ target }}/{{ triple }}/dist {{ TAG }}
    deploy/images/sizes {{ TAG }}

# Build the images for arm64, on amd64
images-arm64 TAG="arm64":
    deploy/images/cross --profile dist $(printf -- '--package=%s ' {{ programs }})
    deploy/images/build {{ arm64 }} {{ TAG }}
    deploy/images/sizes {{ TAG }}

# Run the arm64 programs under qemu-user
check-arm64: images-arm64
    PILLION_ARM64_PROGRAMS={{ arm64 }} cargo test --workspace --test e2e -- --ignored arm64::

# Write the archives and the multi-platform images, with checksums, into target/download; it runs on amd64
dist: on-amd64 (build programs "pillion-man") (images "amd64") (images-arm64 "arm64")
    deploy/dist/pack {{ download }} {{ target }}/{{ triple }}/dist {{ arm64 }} {{ programs }}

# Make them, check them as a user would use them, and run the arm64 programs under qemu-user
check-dist: dist && check-arm64
    deploy/dist/check {{ download }}

[private]
on-amd64:
    @[[ {{ triple }} == x86_64-* ]] || { echo "this recipe needs an amd64 machine" >&2; exit 1; }

# Start deploy/compose.yaml, or bring it up to date
up: images (stack "up")

# Remove it, with all its data
down: (stack "down")

# Run compose on it, as in `just compose logs bootstrap`
[positional-arguments]
compose *ARGUMENTS:
    @{{ just_executable() }} stack compose -- "$@"

# Sharing mounts between a container and the host takes root.
[positional-arguments]
[private]
stack *ARGUMENTS:
    @cargo build --quiet -p pillion-stack
    @$([[ $EUID == 0 ]] || echo sudo --preserve-env --set-home) env "PATH=$PATH" {{ target }}/debug/pillion-stack "$@"

# Run the benchmarks, or some of: latency, scale, million, idle, churn, heap, images, bootstrap, reasons, run, relays, init, csi, claims, ingress, entries, fleet, rollout, failover, busy, limits, nomad, workloads
bench *NAMES: build
    cargo build --profile bench-driver -p pillion-tests --bins
    PILLION_BENCH_PROGRAMS={{ target }}/{{ triple }}/dist {{ target }}/bench-driver/pillion-bench {{ NAMES }}

# Draw docs/plots from the figures that `just bench` saved; it needs matplotlib 3.7 or newer
plots:
    python3 tests/bench/plot.py {{ target }}/{{ triple }}/dist/figures docs/plots

# Install from Git and from packaged crates, and run the quickstart outside the checkout
check-install *FLAGS:
    tests/check-install {{ FLAGS }}
