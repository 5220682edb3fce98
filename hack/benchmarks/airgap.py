"""An air-gap file of 2 GB, from a registry on the host's loopback."""

import hashlib
import json
import os
import shutil
import subprocess
from pathlib import Path

from . import Figures
from .api import ADDRESS, PORT
from .system import cost, run, until, write
from .tools import LAB_FLAGS

PACKAGES = ["docker-registry", "skopeo"]
REGISTRY = "127.0.0.1:5000"
LARGE = [f"docker.io/bench/large:{number}" for number in range(4)]
LAYER_MIB = 460
# The host has its programs, so these are only carried.
PROGRAMS = [
    "release/v1.34.3/bin/linux/amd64/kubelet",
    "containerd/containerd/releases/download/v9.9.9/containerd-static-9.9.9-linux-amd64.tar.gz",
    "opencontainers/runc/releases/download/v9.9.9/runc.amd64",
    "containernetworking/plugins/releases/download/v9.9.9/cni-plugins-linux-amd64-v9.9.9.tgz",
]


def measure(tool: str) -> Figures:
    write("/registry.yaml", f"{{version: 0.1, http: {{addr: '{REGISTRY}'}}, storage: {{filesystem: {{rootdirectory: /registry}}}}}}")
    run("systemd-run docker-registry serve /registry.yaml")
    until("the registry serves", lambda: subprocess.getstatusoutput(f"curl -f {REGISTRY}/v2/")[0] == 0)
    render()
    images = run("bootkube images").split()
    for image in images:
        run(f"ctr -n k8s.io images push --plain-http {mirrored(image)} {image}")
    for image in LARGE:
        push_random(image)
    os.sync()
    if tool == "skopeo":
        spent = cost([f"skopeo copy --src-tls-verify=false docker://{mirrored(it)} oci:/site:{n}" for n, it in enumerate(images + LARGE)] + ["sync"])
        return {"airgap_s": spent.milliseconds / 1000, "airgap_mb": spent.megabytes}
    spent = cost([f"bootkube airgap --output /site.tar --mirror /programs --image {','.join(LARGE)}", "sync"])
    shutil.rmtree("/registry")
    imported = cost(["bootkube start --prepare-host --mirror /site.tar"])
    return {"airgap_s": spent.milliseconds / 1000, "airgap_mb": spent.megabytes, "import_mb": imported.megabytes}


def mirrored(image: str) -> str:
    return f"{REGISTRY}/{image.split('/', 1)[1]}"


def render() -> None:
    for path in PROGRAMS:
        write(f"/programs/{path}", "a program")
    checksum = {"sha256": hashlib.sha256(b"a program").hexdigest()}
    programs = {name: {"version": "9.9.9", **checksum} for name in ["containerd", "runc", "cni-plugins"]}
    registries = {name: {"mirrors": [f"http://{REGISTRY}"]} for name in ["registry.k8s.io", "docker.io"]}
    write("/cluster.yaml", json.dumps({"programs": {"kubelet": checksum, **programs}, "registries": registries}))
    run(f"bootkube render --config /cluster.yaml --api-servers https://{ADDRESS}:{PORT} {LAB_FLAGS}")


def push_random(image: str) -> None:
    run(f"dd if=/dev/urandom of=/random bs=1M count={LAYER_MIB}")
    run("tar -cf /layer.tar --remove-files -C / random")
    run(f"skopeo copy --dest-tls-verify=false --dest-compress-level 1 tarball:/layer.tar docker://{mirrored(image)}")
    Path("/layer.tar").unlink()
