"""``ray-resilience doctor``."""

import contextlib
import dataclasses
import os
import socket
import sys
import uuid
from collections.abc import Iterator, Mapping
from typing import Any

import click

from ray_resilience.cli import checks, common, stores
from ray_resilience.cli.checks import Finding
from ray_resilience.errors import StorageError
from ray_resilience.gpus.devices import Node
from ray_resilience.settings import DEFAULT_LOCAL_DIR
from ray_resilience.storage import Store, secrets
from ray_resilience.threads import map_in_parallel

_ANSWER_S = 90.0
_STYLES = {"ok": "green", "warning": "yellow", "failure": "bold red"}
_SHELL = "this shell"


@click.command()
@click.option("--address", help='Examine every node of this running cluster, such as "auto".')
@click.option("--storage", help="A path or URI that each node must be able to write to.")
@click.option("--local-dir", default=DEFAULT_LOCAL_DIR, show_default=True, help="As in ResilientTorchConfig.")
@stores.timeout_option(default=10)
@common.json_option
def doctor(address: str | None, storage: str | None, local_dir: str, timeout_s: float, as_json: bool) -> None:
    """Check versions, GPUs, NCCL settings, /dev/shm, local_dir and storage. The exit status is 1 on a failure."""
    mask = os.environ.get("CUDA_VISIBLE_DEVICES")
    with _scratch_in(storage, timeout_s) as (store, storage_findings):
        if address is None:
            node = checks.local_ray_node()
            findings = {socket.gethostname(): [*checks.check_machine(node, local_dir, store), *storage_findings]}
            findings[socket.gethostname()].append(checks.check_mask(mask, node))
        else:
            findings, node = _check_cluster(address, local_dir, store)
            findings[_SHELL] = [
                checks.check_mask(mask, node),
                *checks.check_nccl(os.environ),
                *storage_findings,
            ]
    rows = [{"node": where, **dataclasses.asdict(finding)} for where, found in findings.items() for finding in found]
    if as_json:
        common.print_json({"findings": rows})
    else:
        cells = (
            [row["node"], row["check"], row["status"], "\n".join(filter(None, [row["detail"], row["remedy"]]))]
            for row in rows
        )
        common.print_table(["Node", "Check", "Status", "Finding and remedy"], cells, _STYLES)
    sys.exit(int(any(row["status"] == "failure" for row in rows)))


@contextlib.contextmanager
def _scratch_in(storage: str | None, timeout_s: float) -> Iterator[tuple[Store | None, list[Finding]]]:
    """Leave a mark in the storage, so that a node with a folder of its own at that path is found out."""
    if storage is None:
        yield None, []
        return
    store, mark = stores.resolve(storage, timeout_s), f".doctor-{uuid.uuid4().hex}"
    if (finding := checks.check_storage(store)).status != "ok":
        yield None, [finding]
        return
    store.write(mark, b"")
    try:
        yield dataclasses.replace(store, anchor=mark), []
    finally:
        with contextlib.suppress(StorageError):
            store.delete(mark)


def _check_node(record: Mapping[str, Any], local_dir: str, store: Store | None) -> tuple[Node, list[Finding]]:
    from ray_resilience.gpus.placement import discovery

    node = discovery.describe_node(record["NodeID"], record["NodeManagerAddress"], record["Resources"])
    return node, checks.check_machine(node, local_dir, store)


def _check_cluster(address: str, local_dir: str, store: Store | None) -> tuple[dict[str, list[Finding]], Node | None]:
    """Return each node's findings, and the node with GPUs that shares this machine."""
    import ray

    from ray_resilience._compat.ray.actors import NodeHandle

    answer_s = _ANSWER_S + (store.timeout_s if store else 0)

    def check(record: Mapping[str, Any]) -> tuple[Node | None, list[Finding]]:
        try:
            handle = NodeHandle(record["NodeID"], record["NodeManagerAddress"])
            return handle.call(_check_node, record, local_dir, store, timeout_s=answer_s)
        except Exception as error:
            remedy = "Check that the node is healthy and has the same ray-resilience installed."
            return None, [Finding("node", "failure", secrets.explain(error)[-500:], remedy)]

    try:
        ray.init(address=address, log_to_driver=False, logging_level="error")
    except Exception as error:
        raise common.CannotRun(f"Cannot reach a Ray cluster at {address}: {error}") from error
    try:
        records = sorted((node for node in ray.nodes() if node["Alive"]), key=lambda node: node["NodeManagerAddress"])
        results = map_in_parallel(check, records, width=128)
    finally:
        ray.shutdown()
    findings: dict[str, list[Finding]] = {}
    for record, (_, found) in zip(records, results, strict=True):
        findings.setdefault(f"{record['NodeManagerHostname']} [{record['NodeManagerAddress']}]", []).extend(found)
    here = (node for node, _ in results if node and node.ray_ids and node.host == socket.gethostname())
    return findings, next(here, None)
