"""Machine code for a graph: compiled once, and kept in memory and in the user's cache folder.

The key is a digest of the graph, of this compiler's source, of LLVM's version and of the processor. So no entry
outlives a change of the code behind it. Entries that have gone unused are deleted whenever a process first adds one.
"""

import contextlib
import hashlib
import os
import threading
import time
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm

from closedloop_envs import tracing
from metaici._util.folders import cache_folder
from metaici.codegen.graph import Graph
from metaici.codegen.llvm import STAGES, assembly

# An entry is deleted after this many seconds without use, or to keep the folder within this many bytes.
LONGEST_IDLE, MOST_BYTES = 30 * 24 * 3600, 200_000_000

_LOCK = threading.Lock()
_loaded: dict[Graph, tuple[int, ...]] = {}


def machine_code(graph: Graph) -> tuple[int, ...]:
    """Compile or load a graph, and return the addresses of its entry points followed by its number of slots."""
    with _LOCK:
        if (found := _loaded.get(graph)) is None:
            found = _loaded[graph] = _load(graph)
        return found


def _load(graph: Graph) -> tuple[int, ...]:
    machine, engine, salt = _compiler()
    name = "f" + hashlib.sha256(salt + repr(graph).encode()).hexdigest()[:32]
    path = cache_folder() / name
    if content := _read(path):
        with contextlib.suppress(OSError):
            os.utime(path)
    else:
        text, slots = assembly(graph, name)
        module = llvm.parse_assembly(text)
        module.triple = machine.triple
        content = slots.to_bytes(8) + machine.emit_object(module)
        with contextlib.suppress(OSError):  # Without a cache folder, the next process compiles again.
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(_checksum(name, content) + content)  # A reader who finds it half written compiles too.
            _prune(path.parent)
    engine.add_object_file(llvm.ObjectFileRef.from_data(content[8:]))
    engine.finalize_object()
    return *(engine.get_function_address(f"{name}{stage}") for stage in range(STAGES)), int.from_bytes(content[:8])


def _checksum(name: str, content: bytes) -> bytes:
    return hashlib.sha256(name.encode() + content).digest()


def _read(path: Path) -> bytes:
    """Return an entry's content, or nothing if it is missing, damaged or misnamed. Such code would crash."""
    try:
        kept = path.read_bytes()
    except OSError:
        return b""
    return kept[32:] if kept[:32] == _checksum(path.name, kept[32:]) else b""


@cache
def _prune(folder: Path) -> None:
    """Delete the entries that were used least recently, once in a process.

    The folder may be one of the user's, so a file is deleted only if its checksum shows it to be an entry.
    """
    entries = []
    for path in folder.glob("f" + "[0-9a-f]" * 32):
        with contextlib.suppress(OSError):  # Another process may be pruning too.
            entries.append((path.stat(), path))
    total = 0
    for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
        total += status.st_size
        if (total > MOST_BYTES or time.time() - status.st_mtime > LONGEST_IDLE) and _read(path):
            path.unlink(missing_ok=True)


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
