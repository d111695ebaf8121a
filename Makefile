# Every target but `unit` and `lint` needs root. docs/dev/testing.md describes them.

PYTHON ?= python3
BIN := .venv/bin
HOST_PACKAGES := git mmdebstrap debian-archive-keyring gcc libc6-dev python3 python3-venv util-linux erofs-utils
# Folders of integration/ that have targets of their own.
APART := clouds engines install others reboot
ON_NODE := integration $(addprefix --ignore=integration/,$(APART))
# Each worker has a test node, and takes whole files, whose tests often share a config.
# A node needs two cores. With fewer, its pods miss their probes.
NODES ?= $(shell cores=$$(nproc); echo $$((cores < 4 ? 1 : cores < 6 ? 2 : 3)))
SIDE_BY_SIDE := -n $(NODES) --dist loadfile
PLATFORMS := integration/install/platforms
UPGRADE := integration/install/test_upgrade.py

.PHONY: demo test unit integration test-slow test-faults test-differential test-install test-clusters test-upgrade test-reboot test-engines test-servers test-vm bench lint gpu-check gpu-kit gpu-rehearsal gpu-record node-up node-down reference proto host-packages

demo: node-up
	$(BIN)/python -m integration.demo

test: host-packages unit integration

unit: .venv/installed
	$(BIN)/pytest -q -n auto --maxprocesses 4 tests

# A node that is already up may run older code, so these start their own.
integration: host-packages node-down
	$(BIN)/pytest -q $(SIDE_BY_SIDE) --durations=5 -m "not slow" $(ON_NODE)

test-slow: host-packages node-down
	$(BIN)/pytest -q $(SIDE_BY_SIDE) -m slow $(ON_NODE)

# 500 seeded faults, and damage to every file of a snapshot.
test-faults: host-packages node-down
	WARMPOD_FAULTS=500 $(BIN)/pytest -v integration/faults

test-differential: host-packages node-down
	WARMPOD_COMBINATIONS=200 $(BIN)/pytest -q integration/test_differential.py

# install, uninstall, the chart and pipx, on a machine of namespaces whose init is systemd.
test-install: host-packages node-down
	$(BIN)/pytest -q --durations=3 integration/install --ignore=$(UPGRADE) --ignore=$(PLATFORMS) $(TESTS)

# A capture and a restore on each platform's quirks, and the clouds' stores on emulators.
test-clusters: host-packages node-down
	$(BIN)/pytest -q integration/test_mesh.py
	$(BIN)/pytest -q --durations=6 $(PLATFORMS) $(TESTS)
	$(BIN)/pytest -q integration/clouds

# From the last release to this working tree, on the same kind of machine.
test-upgrade: host-packages node-down
	$(BIN)/pytest -q $(UPGRADE)

# An install and a real reboot, on cgroup v2 in a QEMU guest.
test-reboot: HOST_PACKAGES += qemu-system-x86 e2fsprogs
test-reboot: host-packages node-down
	$(BIN)/pytest -q -s integration/reboot

# vLLM on the CPU, and the adapters against the engines' source. It downloads about 3 GB.
test-engines: host-packages node-down
	$(BIN)/pytest -q integration/engines

# Other people's servers, from their packages. It prints their start times.
test-servers: host-packages node-down
	$(BIN)/pytest -q -s integration/others $(TESTS)

bench: host-packages node-down
	$(BIN)/python -m integration.bench

# A short set of tests on cgroup v2. With TESTS=integration, all of them.
test-vm: HOST_PACKAGES += qemu-system-x86 e2fsprogs
test-vm: host-packages node-down
	$(BIN)/python -m integration.vm $(TESTS)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Installs nothing: the machine may have no network. docs/details/gpu.md says what PYTHON needs.
gpu-check:
	$(PYTHON) -m integration.conformance --require-gpu

# For a GPU machine with no network, CRIU or Kubernetes. docs/dev/gpu-kit.md describes these three.
gpu-kit gpu-rehearsal: HOST_PACKAGES += patchelf
gpu-kit: host-packages .venv/installed
	$(BIN)/python -m integration.gpu_kit.build build/gpu-kit

# OPTIONS are arguments for the kit's `run`. The fake driver can take a risky case.
gpu-rehearsal: OPTIONS ?= --stage all --risky 'a lock during a long kernel'
gpu-rehearsal: gpu-kit
	$(BIN)/python -m integration.gpu_kit.rehearsal build/gpu-kit build/gpu-rehearsal $(OPTIONS)

gpu-record: .venv/installed
	$(BIN)/python -m integration.gpu_kit.keep "$(RECORD)" "$(NAME)"

node-up: host-packages .venv/installed
	$(BIN)/python -m integration.node up

node-down: .venv/installed
	$(BIN)/python -m integration.node down

reference: .venv/installed
	$(BIN)/python -m tests.reference

proto: .venv/installed
	$(BIN)/python -m grpc_tools.protoc -I. --python_out=. --pyi_out=. warmpod/cri_proxy/cri.proto

host-packages:
	@missing=$$(for package in $(HOST_PACKAGES); do \
	    dpkg-query -W -f='$${Status}' $$package 2>/dev/null | grep -q 'ok installed' || echo $$package; \
	done); \
	if [ -n "$$missing" ]; then \
	    echo "Installing with apt:" $$missing; \
	    apt-get update -qq; \
	    DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends $$missing; \
	fi

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@
