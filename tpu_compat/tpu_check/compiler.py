"""Hands a lowered step to jax and libtpu, in a process of their own.

As a program: `compiler.py JOB TOPOLOGY REPLICAS` prints what the TPU compiler says, as JSON.
With the topology `cpu`, it runs one step on that many CPU devices instead.
"""

from __future__ import annotations

import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from typing import TYPE_CHECKING, Any

import numpy as np

from tpu_compat.errors import DeviceError

if TYPE_CHECKING:  # the compiler's own process must not import TensorFlow
    from tpu_compat.tpu_check.tracing import Lowered

# Without these, libtpu asks a cloud metadata address who it is, and takes a machine-wide lock.
OFFLINE = {
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v5litepod-8",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_WORKER_ID": "0",
    "TPU_LOG_DIR": "disabled",
    "NO_GCE_CHECK": "true",
    "JAX_PLATFORMS": "cpu",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
}


def require_extra() -> None:
    if not all(map(importlib.util.find_spec, ("jax", "libtpu"))):
        raise DeviceError(
            "check --tpu needs Google's TPU compiler. In the checkout: pip install '.[tpu-check]'"
        )


def submit(lowered: Lowered, topology: str, replicas: int) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        job = os.path.join(folder, "job.npz")
        np.savez(
            job,
            *(lowered.arguments if topology == "cpu" else []),
            hlo=np.frombuffer(lowered.hlo, np.uint8),
        )
        command = [sys.executable, "-m", __name__, job, topology, str(replicas)]
        done = subprocess.run(
            command, env={**os.environ, **OFFLINE}, capture_output=True, text=True
        )
    if done.returncode:
        raise DeviceError(f"The TPU compiler did not start for {topology}:\n{done.stderr[-1500:]}")
    return json.loads(done.stdout.splitlines()[-1])


def _compile(hlo: bytes, devices: Any, load: bool) -> Any:
    from jax._src import compiler
    from jax._src.interpreters import mlir
    from jax._src.lib import _jax, xla_client
    from jax._src.lib.mlir import ir

    assignment = np.array([[device.id] for device in devices])
    options = compiler.get_compile_options(len(devices), 1, device_assignment=assignment)
    with mlir.make_ir_context():
        module = ir.Module.parse(_jax.mlir.hlo_to_stablehlo(hlo))
        operations: list[Any] = []

        def note(operation: Any) -> Any:
            operations.append(operation)
            return ir.WalkResult.ADVANCE

        module.operation.walk(note)
        # TensorFlow ends a program with copies, which have no StableHLO form.
        for copy in [operation for operation in operations if operation.name == "mhlo.copy"]:
            copy.results[0].replace_all_uses_with(copy.operands[0])
            copy.erase()
        client = devices[0].client
        build = client.compile_and_load if load else client.compile
        return build(module, xla_client.DeviceList(tuple(devices)), options)


def _for_tpu(hlo: bytes, topology: str, replicas: int) -> dict[str, Any]:
    import jax
    from jax.experimental import topologies

    devices = topologies.get_topology_desc(topology, "tpu").devices[:replicas]
    try:
        memory = _compile(hlo, devices, load=False).get_compiled_memory_stats()
    except jax.errors.JaxRuntimeError as error:
        return {"error": str(error)}
    return {"peak": memory.peak_memory_in_bytes, "devices": len(devices)}


def _on_cpus(hlo: bytes, arguments: list[np.ndarray], replicas: int) -> dict[str, Any]:
    import jax

    jax.config.update("jax_num_cpu_devices", replicas)
    jax.config.update("jax_enable_x64", True)
    devices = jax.devices("cpu")
    sharding = jax.NamedSharding(jax.sharding.Mesh(devices, "replica"), jax.P())
    placed = [
        jax.make_array_from_single_device_arrays(
            each.shape[1:],
            sharding,
            [jax.device_put(each[i % len(each)], d) for i, d in enumerate(devices)],
        )
        for each in arguments
    ]
    outputs = _compile(hlo, devices, load=True).execute_sharded(placed)
    return {
        "outputs": [
            np.asarray(each[0]).tolist() for each in outputs.disassemble_into_single_device_arrays()
        ]
    }


def _main(path: str, topology: str, replicas: str) -> None:
    os.environ.update(OFFLINE)
    job = np.load(path)
    hlo, arguments = job["hlo"].tobytes(), [job[f"arr_{i}"] for i in range(len(job.files) - 1)]
    answer = (
        _on_cpus(hlo, arguments, int(replicas))
        if topology == "cpu"
        else _for_tpu(hlo, topology, int(replicas))
    )
    print(json.dumps(answer))


if __name__ == "__main__":
    _main(*sys.argv[1:])
