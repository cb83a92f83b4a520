"""Machine code for a graph: compiled once, and kept in memory and in the user's cache folder.

The key is a digest of the graph, of this compiler's source, of LLVM's version and of the processor. So no entry
outlives a change of the code behind it.
"""

import contextlib
import hashlib
import os
import threading
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm
import platformdirs

from closedloop_envs import tracing
from metaici.codegen.graph import Graph
from metaici.codegen.llvm import STAGES, assembly

_LOCK = threading.Lock()
_loaded: dict[Graph, tuple[int, ...]] = {}


def machine_code(graph: Graph) -> tuple[int, ...]:
    """The addresses of the graph's entry points, and then the number of slots that they need."""
    with _LOCK:
        if (found := _loaded.get(graph)) is None:
            found = _loaded[graph] = _load(graph)
        return found


def _load(graph: Graph) -> tuple[int, ...]:
    machine, engine, salt = _compiler()
    name = "f" + hashlib.sha256(salt + repr(graph).encode()).hexdigest()[:32]
    path = Path(os.environ.get("METAICI_CACHE") or platformdirs.user_cache_dir("metaici")) / name
    digest, content = b"", b""

    def checksum() -> bytes:
        return hashlib.sha256(name.encode() + content).digest()

    with contextlib.suppress(OSError):
        digest, content = (kept := path.read_bytes())[:32], kept[32:]
    if digest != checksum():  # Damaged or misnamed code would crash the process.
        text, slots = assembly(graph, name)
        module = llvm.parse_assembly(text)
        module.triple = machine.triple
        content = slots.to_bytes(8) + machine.emit_object(module)
        with contextlib.suppress(OSError):  # Without a cache folder, the next process compiles again.
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(checksum() + content)  # A reader who finds it half written compiles too.
    engine.add_object_file(llvm.ObjectFileRef.from_data(content[8:]))
    engine.finalize_object()
    return *(engine.get_function_address(f"{name}{stage}") for stage in range(STAGES)), int.from_bytes(content[:8])


@cache
def _compiler() -> tuple[Any, Any, bytes]:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    cpu, features = llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
    target = llvm.Target.from_default_triple()
    machines = [target.create_target_machine(cpu, features, opt=1, jit=True) for _ in range(2)]
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machines[1])  # It takes its machine over.
    sources = [
        Path(tracing.__file__),
        *(Path(__file__).with_name(f"{n}.py") for n in ("graph", "llvm", "tanh", "cache")),
    ]
    host = f"{llvm.llvm_version_info} {machines[0].triple} {cpu} {features}"
    return machines[0], engine, host.encode() + b"".join(path.read_bytes() for path in sources)
