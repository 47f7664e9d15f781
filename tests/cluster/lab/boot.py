"""The cluster from inside its namespaces, in its own folder. Its arguments are image archives to load."""

import json
import os
import resource
import subprocess
import sys
import time
from pathlib import Path

from cluster.lab.images import PAUSE
from cluster.lab.node import CONTROLLERS
from support import pki
from support.programs import run

HERE = Path.cwd()
NODE, NODE_IP, PODS = "node1", "10.200.0.1", "10.200.0.0/24"
SERVICES, API_IP, DNS_IP = "10.96.0.0/16", "10.96.0.1", "10.96.0.10"
ETCD = "http://127.0.0.1:2379"
USERS = {
    "api": "/CN=apiserver",
    "admin": "/O=system:masters/CN=admin",
    "controllers": "/CN=system:kube-controller-manager",
    "scheduler": "/CN=system:kube-scheduler",
    "kubelet": f"/O=system:nodes/CN=system:node:{NODE}",
    "proxy": "/CN=system:kube-proxy",
}
# kubelet insists on these, and they are not namespaced. It is shown copies, so the machine's stay as they are.
KERNEL_SETTINGS = {
    "vm/overcommit_memory": 1,
    "vm/panic_on_oom": 0,
    "kernel/panic": 10,
    "kernel/panic_on_oops": 1,
    "kernel/keys/root_maxkeys": 1_000_000,
    "kernel/keys/root_maxbytes": 25_000_000,
}
FLAGS = {
    "etcd": {
        "data-dir": "/run/etcd",
        "listen-client-urls": ETCD,
        "advertise-client-urls": ETCD,
        "listen-peer-urls": "http://127.0.0.1:2380",
    },
    "kube-apiserver": {
        "etcd-servers": ETCD,
        "advertise-address": NODE_IP,
        "service-cluster-ip-range": SERVICES,
        "tls-cert-file": "api.crt",
        "tls-private-key-file": "api.key",
        "client-ca-file": "ca.crt",
        "authorization-mode": "Node,RBAC",
        "enable-admission-plugins": "NodeRestriction,OwnerReferencesPermissionEnforcement",
        "service-account-issuer": "https://kubernetes.default.svc.cluster.local",
        "service-account-key-file": "accounts.key",
        "service-account-signing-key-file": "accounts.key",
        "kubelet-client-certificate": "admin.crt",
        "kubelet-client-key": "admin.key",
        "kubelet-preferred-address-types": "InternalIP",
    },
    "kube-controller-manager": {
        "kubeconfig": "controllers.conf",
        "leader-elect": "false",
        "secure-port": 0,
        "use-service-account-credentials": "true",
        "service-account-private-key-file": "accounts.key",
        "root-ca-file": "ca.crt",
        "flex-volume-plugin-dir": HERE / "plugins",
    },
    "kube-scheduler": {"kubeconfig": "scheduler.conf", "leader-elect": "false", "secure-port": 0},
    "containerd": {"config": "containerd.toml"},
    "kubelet": {"config": "kubelet.json", "kubeconfig": "kubelet.conf", "node-ip": NODE_IP},
    "kube-proxy": {
        "kubeconfig": "proxy.conf",
        "proxy-mode": "iptables",
        "cluster-cidr": PODS,
        "conntrack-max-per-core": 0,
        "oom-score-adj": 0,
    },
    "coredns": {"conf": "Corefile"},
}

processes = {}


def start(program):
    with (HERE / f"{program}.log").open("a") as log:
        flags = [f"--{name}={value}" for name, value in FLAGS[program].items()]
        processes[program] = subprocess.Popen([program, *flags], stdin=subprocess.DEVNULL, stdout=log, stderr=log)
    if program == "kube-apiserver":
        until("kubectl", "get", "--raw=/readyz")


def stop(program):
    processes[program].kill()
    processes[program].wait()


def until(*command):
    deadline_s = time.monotonic() + 120
    while subprocess.run(command, capture_output=True).returncode:
        if time.monotonic() > deadline_s:
            run(*command)  # for its error
        time.sleep(0.3)


def write(name, content):
    (HERE / name).parent.mkdir(exist_ok=True)
    (HERE / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return HERE / name


def hide_the_machine():
    run("hostname", NODE)
    run("mount", "-t", "sysfs", "sysfs", "/sys")
    for folder in ("/sys/fs/cgroup", "/run"):
        run("mount", "-t", "tmpfs", "tmpfs", folder)
    for name in CONTROLLERS:
        options = "none,name=systemd" if name == "systemd" else name
        run("mount", "--mkdir", "-t", "cgroup", "-o", options, "cgroup", f"/sys/fs/cgroup/{name}")
    for name in ("lib", "log"):
        (HERE / name).mkdir()
        run("mount", "--bind", name, f"/var/{name}")
    for setting, value in KERNEL_SETTINGS.items():
        run("mount", "--bind", write(f"kernel/{Path(setting).name}", f"{value}\n"), f"/proc/sys/{setting}")
    run("mount", "--bind", write("resolv.conf", f"nameserver {DNS_IP}\n"), "/etc/resolv.conf")
    run("mount", "--make-rshared", "/")


def make_the_network():
    run("ip", "link", "set", "lo", "up")
    # Without an address of its own, a bridge takes a pod's, and changes it whenever that pod goes.
    run("ip", "link", "add", "cni0", "address", "02:00:00:00:00:01", "up", "type", "bridge")
    run("ip", "address", "add", f"{NODE_IP}/24", "dev", "cni0")
    run("ip", "route", "add", SERVICES, "dev", "cni0")
    run("sysctl", "-w", "net.ipv4.ip_forward=1", "net.bridge.bridge-nf-call-iptables=1")
    addresses = {"type": "host-local", "subnet": PODS, "gateway": NODE_IP, "routes": [{"dst": SERVICES}]}
    bridge = {"type": "bridge", "bridge": "cni0", "isGateway": True, "hairpinMode": True, "ipam": addresses}
    write("cni/pods.conflist", {"cniVersion": "1.0.0", "name": "pods", "plugins": [bridge]})


def make_credentials():
    pki.authority(HERE)
    run("openssl", "ecparam", "-name", "prime256v1", "-genkey", "-noout", "-out", "accounts.key")
    cluster = {"server": "https://127.0.0.1:6443", "certificate-authority": str(HERE / "ca.crt")}
    for name, subject in USERS.items():
        pki.certificate(HERE, name, subject, [f"IP:{ip}" for ip in ("127.0.0.1", NODE_IP, API_IP)])
        user = {"client-certificate": str(HERE / f"{name}.crt"), "client-key": str(HERE / f"{name}.key")}
        parts = {"cluster": cluster, "user": user, "context": {"cluster": "lab", "user": "lab"}}
        lists = {f"{kind}s": [{"name": "lab", kind: part}] for kind, part in parts.items()}
        write(f"{name}.conf", {"apiVersion": "v1", "kind": "Config", "current-context": "lab", **lists})
    os.environ |= {"KUBECONFIG": str(HERE / "admin.conf"), "KUBECACHEDIR": str(HERE / "kubectl")}


def start_the_runtime(archives):
    cri = 'plugins."io.containerd.grpc.v1.cri"'
    settings = {
        'plugins."io.containerd.internal.v1.opt".path': str(HERE / "opt"),
        f"{cri}.sandbox_image": PAUSE,
        f"{cri}.restrict_oom_score_adj": True,
        f"{cri}.disable_apparmor": True,
        f"{cri}.cni.bin_dir": "/usr/lib/cni",
        f"{cri}.cni.conf_dir": str(HERE / "cni"),
    }
    write("containerd.toml", "version = 2\n" + "".join(f"{key} = {json.dumps(v)}\n" for key, v in settings.items()))
    start("containerd")
    until("ctr", "version")
    for archive in archives:
        run("ctr", "--namespace=k8s.io", "images", "import", archive)
        Path(archive).unlink()


def start_the_node():
    settings = {
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "authentication": {"x509": {"clientCAFile": str(HERE / "ca.crt")}},
        "tlsCertFile": str(HERE / "kubelet.crt"),
        "tlsPrivateKeyFile": str(HERE / "kubelet.key"),
        "cgroupDriver": "cgroupfs",
        "failCgroupV1": False,
        "oomScoreAdj": 0,
        "maxOpenFiles": resource.getrlimit(resource.RLIMIT_NOFILE)[1],
        "clusterDNS": [DNS_IP],
        "clusterDomain": "cluster.local",
        "resolvConf": "",
        "volumePluginDir": str(HERE / "plugins"),
        "imageGCHighThresholdPercent": 100,  # an image that was collected could not be pulled again
        "evictionHard": {"memory.available": "100Mi"},
    }
    write("kubelet.json", settings)
    for program in ("kubelet", "kube-proxy"):
        start(program)
    until("kubectl", "wait", "--for=condition=Ready", f"node/{NODE}", "--timeout=2s")


def start_dns():
    """CoreDNS runs beside the node rather than in a pod, so its Service is given its endpoint by hand."""
    zone = f"kubernetes cluster.local in-addr.arpa {{\n kubeconfig {HERE}/admin.conf lab\n ttl 5\n}}"
    write("Corefile", f".:53 {{\n bind {NODE_IP}\n {zone}\n}}\n")
    start("coredns")
    ports = [{"name": protocol.lower(), "port": 53, "protocol": protocol} for protocol in ("UDP", "TCP")]
    metadata = {"name": "kube-dns", "namespace": "kube-system", "labels": {"kubernetes.io/service-name": "kube-dns"}}
    service = {"apiVersion": "v1", "kind": "Service", "spec": {"clusterIP": DNS_IP, "ports": ports}}
    endpoints = {"apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice", "addressType": "IPv4", "ports": ports}
    for manifest in (service, endpoints | {"endpoints": [{"addresses": [NODE_IP]}]}):
        run("kubectl", "create", "--filename=-", input=json.dumps(manifest | {"metadata": metadata}))


def main():
    hide_the_machine()
    make_the_network()
    make_credentials()
    for program in ("etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler"):
        start(program)
    start_the_runtime(sys.argv[1:])
    start_dns()
    start_the_node()
    print("done", flush=True)
    for verb, program in map(str.split, sys.stdin):
        {"start": start, "stop": stop}[verb](program)
        print("done", flush=True)


if __name__ == "__main__":
    main()
