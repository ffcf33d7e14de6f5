# shellcheck shell=bash
# The steps of .ci/run.

# In the order in which they start: what compiles comes first, and then the labs, the longest first.
# shellcheck disable=SC2034 # .ci/run reads it.
steps=(
    images packages linters tests binding monitoring faults released
    lab_1 lab_2 fabric kubernetes runtimes debian_13
)

python_tools=$PWD/target/python-tools
export HELM=$PWD/target/helm/bin/helm
export NODE_PATH=$PWD/target/node-tools/node_modules
export PATH=$python_tools/bin:$NODE_PATH/.bin:$PATH
export LIBCLANG_PATH=/usr/lib/llvm-14/lib
# Nothing is compiled twice here.
export CARGO_INCREMENTAL=0

step_tools() {
    export DEBIAN_FRONTEND=noninteractive
    apt-get -qq update
    apt-get -qq install --no-install-recommends \
        apache2-utils curl e2fsprogs gcc jq libclang-14-dev libibverbs-dev libpam0g-dev \
        librdmacm-dev mmdebstrap openssh-client openssl pkg-config prometheus \
        prometheus-node-exporter prometheus-process-exporter python3-jsonschema python3-pytest \
        python3-pip python3-venv python3-yaml qemu-system-x86 rpm shellcheck slurm-client >/dev/null
    /usr/bin/python3 -m venv --system-site-packages "$python_tools"
    "$python_tools/bin/pip" install --quiet --requirement .ci/requirements.txt
    command -v npm >/dev/null || apt-get -qq install --no-install-recommends npm >/dev/null
    npm install --silent --no-audit --no-fund --prefix target/node-tools \
        @eslint/js@9.39.5 eslint@9.39.5 globals@16.5.0 typescript@5.9.3
    micromamba create --yes --quiet --override-channels --channel conda-forge \
        --prefix "${HELM%/bin/helm}" kubernetes-helm
}

step_images() {
    tests/lab/run image
    tests/lab/run --release 13 image
    tests/lab/run --fabric image
    tests/lab/run --runtimes image
}

step_packages() {
    deploy/packaging/build
}

# Gives the tests the packaged binary and the .deb.
with_packages() {
    needs packages
    export LAB_BINARY=$PWD/target/packages/rdma-health
    LAB_DEB=$(realpath -e target/packages/*.deb)
    export LAB_DEB
}

step_linters() {
    local python scripts
    # cargo fmt would miss the launchers, whose modules a macro declares.
    git ls-files '*.rs' | xargs rustfmt --edition 2024 --check
    cargo clippy --locked --workspace --all-targets --all-features -- -D warnings
    # With the product's lock file and profile, the fuzzers reuse the crates that were just checked.
    cp Cargo.lock fuzz/
    CARGO_PROFILE_DEV_DEBUG=false \
        cargo clippy --manifest-path fuzz/Cargo.toml --target-dir target --all-targets -- -D warnings
    git grep -lE '^#!/bin/(ba)?sh|^# shellcheck shell=' ':!*.md' | xargs shellcheck --external-sources
    mapfile -t python < <(git ls-files '*.py' tests/lab/run)
    ruff check "${python[@]}"
    ruff format --check "${python[@]}"
    mypy --strict dashboards/source
    mypy --strict --ignore-missing-imports --follow-imports=skip deploy/ansible/roles/*/*/*.py
    (cd deploy/ansible && ansible-lint --offline)
    # The page has both files as one script.
    scripts=(daemon/src/preflight/view/html/{unpack,draw}.js)
    cat "${scripts[@]}" | eslint --config .ci/eslint.config.js --stdin
    eslint --config .ci/eslint.config.js .ci/eslint.config.js
    tsc --allowJs --checkJs --noEmit --noImplicitAny --target es2022 "${scripts[@]}"
    gcc -fsyntax-only -fanalyzer -D_GNU_SOURCE -Wall -Wextra -Werror \
        tests/lab/programs/*.c tests/bench/node/*.c
}

step_tests() {
    cargo test --locked
}

# The verbs binding against rdma-sys, and netlink against its header.
step_binding() {
    cargo test --locked --package rdma-health-probes --features abi-check --lib
}

step_released() {
    with_packages
    BINARY=$LAB_BINARY tests/released/run
}

# Rules, dashboards, hooks, the chart, the role and saved sysfs trees.
step_monitoring() {
    with_packages
    python dashboards/source/generate.py --check
    promtool check metrics <tests/e2e/check/golden/metrics.txt
    BINARY=$LAB_BINARY python -m pytest -q -ra --durations=5 tests/monitoring tests/chart tests/sysfs
    python tests/lab/run --rollout -q test_role_files.py
}

step_faults() {
    with_packages
    # The soak takes ten minutes; tests/bench/node/faults alone includes it.
    tests/bench/node/faults -q -ra --durations=5 -k 'not stay_flat'
}

# lab ARGUMENT...: runs a lab of its own, with the .deb. Its console logs stay after a failure.
lab() {
    with_packages
    needs images
    local state
    state=$(mktemp -d)
    LAB_STATE=$state/lab tests/lab/run --durations=0 --durations-min=5 "$@"
    rm -r "$state"
}

step_lab_1() { lab --shard=1/2; }
step_lab_2() { lab --shard=2/2; }
step_fabric() { lab --fabric --slice; }
step_kubernetes() { lab --kubernetes --slice; }
step_runtimes() { lab --runtimes --slice; }
step_debian_13() { lab --release 13 --slice; }

# This one runs only when it is named.
step_debian_11() { lab --release 11 --slice; }
