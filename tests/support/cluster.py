"""Serves a model on Ray, and loses a rank in mid-stream. Prints what it saw as JSON.

With two nodes, the second is killed and a third is brought in. With one, just the rank is killed.
Run it only as `NAMESPACES + [python, -m, this, MODEL, FOLDER, NODES]`: Ray asks outside addresses
at start-up. No namespace has a route beyond its veth pairs, and each ends with its first process.
"""

import json
import os
import secrets
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import httpx
import psutil

NAMESPACES = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
HEAD, URL = "10.77.0.1", "http://127.0.0.1:8000"
PROMPT, NUM_TOKENS = "The lighthouse keeper climbed the stairs, and", 120
CLIENT = httpx.Client(trust_env=False, headers={"connection": "close"})
ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "JAX_PLATFORMS": "cpu",
    "TPU_SKIP_MDS_QUERY": "1",
    "HF_HUB_OFFLINE": "1",
    "RAY_ADDRESS": f"{HEAD}:6379",
    "RAY_health_check_period_ms": "1000",  # so that Ray, too, soon gives a lost node up
}
RAY_START = [sys.executable, "-m", "ray.scripts.scripts", "start"]
RAY_START += ["--object-store-memory=80000000"]


def run(*command):
    subprocess.run(command, check=True, stdout=sys.stderr)


def wait_for(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, condition
        time.sleep(0.1)


def start_node(number):
    """Killing the process that this returns ends the node's every process, and its link."""
    link, address = f"node{number}", f"10.77.0.{number}"
    script = (
        f"echo; read _; ip link set lo up; ip address add {address}/24 dev {link}; "
        f'ip link set {link} up; exec "$@" --node-ip-address={address} >&2'
    )
    joining = [*RAY_START, f"--address={HEAD}:6379", "--num-cpus=1", "--block"]
    # At 0, Ray refuses to join a cluster. It is given both addresses, so it has none to look up.
    environment = os.environ | {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1"}
    settings = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "env": environment}
    node = subprocess.Popen([*NAMESPACES, "sh", "-ec", script, "sh", *joining], **settings)
    node.stdout.readline()
    run("ip", "link", "add", f"to{link}", "type", "veth", "peer", link, "netns", str(node.pid))
    run("ip", "link", "set", f"to{link}", "master", "switch", "up")
    node.stdin.write(b"\n")
    node.stdin.flush()
    return node


def is_healthy():
    with suppress(httpx.TransportError):
        return CLIENT.get(f"{URL}/health").status_code == 200
    return False


def rank_processes():
    return [
        p
        for p in psutil.process_iter(["cmdline"])
        if "_RankActor" in " ".join(p.info["cmdline"] or ())
    ]


def main(model, folder, num_nodes):
    assert os.getpid() == 1 and not [
        line for line in Path("/proc/net/route").read_text().splitlines()[1:] if line
    ], "this must have namespaces of its own"
    os.environ.update(ENVIRONMENT, RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex())
    run("ip", "link", "set", "lo", "up")
    run("ip", "link", "add", "switch", "address", "02:00:00:00:00:01", "type", "bridge")
    run("ip", "address", "add", f"{HEAD}/24", "dev", "switch")
    run("ip", "link", "set", "switch", "up")
    head = (
        "--head",
        f"--node-ip-address={HEAD}",
        "--include-dashboard=false",
        f"--temp-dir={folder}",
    )
    node, has_two = None, num_nodes == "2"
    run(*RAY_START, *head, f"--num-cpus={1 if has_two else 2}")
    if has_two:
        node = start_node(2)

    log = Path(folder, "server.log")
    flags = "-pp 2 --distributed-executor-backend ray --max-model-len 256 --host 127.0.0.1"
    flags += " --distributed-timeout-seconds 60"  # a new node may be slow to start
    command = [sys.executable, "-m", "paceline", "serve", model, *flags.split()]
    with log.open("w") as output:
        server = subprocess.Popen(command, stdout=output, stderr=output)
    try:
        wait_for(lambda: is_healthy() or server.poll() is not None)
        seen = {"text": "", "ranks": len(rank_processes())}
        body = {"prompt": PROMPT, "max_tokens": NUM_TOKENS, "temperature": 0, "stream": True}
        options = {"json": body | {"ignore_eos": True}, "timeout": 300, "trust_env": False}
        with httpx.stream("POST", f"{URL}/v1/completions", **options) as response:
            for line in response.iter_lines():
                if line.startswith("data: {"):
                    seen["text"] += json.loads(line[6:])["choices"][0]["text"]
                if seen["text"] and "seconds_to_notice" not in seen:
                    (node or rank_processes()[-1]).kill()
                    killed = time.monotonic()
                    wait_for(lambda: not is_healthy())
                    seen["seconds_to_notice"] = time.monotonic() - killed
                    node = node and start_node(3)
        server.terminate()
        server.wait(60)
        wait_for(lambda: not rank_processes(), 60)
        print(json.dumps(seen | {"log": log.read_text()}))
    finally:
        print(log.read_text(), file=sys.stderr)


if __name__ == "__main__":
    main(*sys.argv[1:])
