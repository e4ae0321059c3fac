"""Every private JAX name that allranks uses, and every difference between JAX versions.

JAX and NumPy are imported inside the functions: a recorded script must be free to configure them first, and the
coordinator's process needs only jaxlib.
"""

from __future__ import annotations

import functools
import importlib
import inspect
import itertools
import re
import sys
import threading
import traceback
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import FrameType
from typing import Any, NamedTuple

from allranks.probes.callsite.operands import variables
from allranks.probes.patching import Patches


def _private(name: str) -> Any:
    return importlib.import_module(f"jax._src.{name}")


def _native() -> Any:
    return importlib.import_module("jaxlib._jax")


@functools.cache
def version() -> tuple[int, ...]:
    return tuple(map(int, importlib.import_module("jaxlib.version").__version__.split(".")[:2]))


def pairs_by_source_location(platform: str) -> bool:
    """From 0.12 on, gloo pairs collectives by an executable's fingerprint, which covers its source lines."""
    return platform == "cpu" and version() >= (0, 12)


def cpu_timeout_flags() -> list[str]:
    """XLA aborts on a flag that it does not know."""
    flags = ["xla_cpu_collective_call_terminate_timeout_seconds", "xla_cpu_collective_timeout_seconds"]
    return flags if version() >= (0, 9) else []


def hide_from_source_locations(folder: str) -> None:
    """Keep our own frames out of compiled programs and of JAX's tracebacks."""
    _private("source_info_util").register_exclusion(folder)


@contextmanager
def separate_caches() -> Iterator[None]:
    """What is compiled meanwhile has no source lines, and no other code finds it in JAX's caches.

    Otherwise a rank that the user has inspected would go on with programs that do not pair with its peers'.
    """
    part_of_every_cache_key = _private("xla_metadata").set_xla_metadata(allranks="looking")
    with part_of_every_cache_key, _private("config").traceback_in_locations_limit(0):
        yield


# Launches


class Executable(NamedTuple):
    """A view of one compiled program. Do not keep it: it keeps the program alive."""

    owner: Any  # lives as long as the program, and takes weak references
    key: int

    @property
    def name(self) -> str:
        return str(self._module().name).removeprefix("jit_").removeprefix("pmap_")

    @property
    def has_ordered_effects(self) -> bool:
        return bool(self.owner.ordered_effects)

    @property
    def fingerprint(self) -> bytes:
        return bytes(self.owner.xla_executable.fingerprint or b"")

    def devices(self) -> list[Any]:
        """In the order of the program's device assignment."""
        owner = self.owner
        if owner.name == "parallel computation":  # pmap before 0.10, whose shardings name local devices only
            local = owner.xla_executable.local_devices()
            every = sorted(local[0].client.devices(), key=lambda device: device.process_index)
            return every if every[-1].process_index else list(local)
        shardings = [*owner.in_handler.in_shardings, *owner.out_handler.out_shardings]
        return list(shardings[0]._device_assignment if shardings else owner.xla_executable.local_devices())

    def argument_shardings(self) -> list[Any]:
        return list(self.owner.in_handler.in_shardings)

    def results(self) -> list[tuple[Any, Any]]:
        """The sharding and the abstract value of each."""
        return list(zip(self.owner.out_handler.out_shardings, self.owner.out_handler.out_avals))

    def text(self) -> str:
        return str(self._module().to_string())

    def aliased_results(self, text: str) -> frozenset[int]:
        """The positions of the results that reuse the buffer of a donated argument. `text` is the program's."""
        header = text.partition("\n")[0]
        tokens = len(self.owner.ordered_effects)  # XLA's results begin with these
        return frozenset(int(position or 0) - tokens for position in re.findall(r"\{(\d*)\}: \(\d+,", header))

    def canonical_lines(self) -> list[str]:
        """The instructions without names and source locations. XLA's own fingerprints leave out constants."""
        options = _hlo().HloPrintOptions.canonical()
        options.print_large_constants = True
        return str(self._module().to_string(options)).splitlines()[1:]

    def kept(self, arguments: Sequence[Any]) -> list[Any]:
        return [argument for index, argument in enumerate(arguments) if index in self.owner.kept_var_idx]

    def replace(self, compiled: Any) -> None:
        """Launch another compilation of the same program from now on. Only Python dispatch takes notice."""
        self.owner.xla_executable = compiled

    def _module(self) -> Any:
        return self.owner.xla_executable.hlo_modules()[0]


def _hlo() -> Any:
    try:
        return importlib.import_module("jaxlib._hlo")
    except ImportError:
        return _native()


def parse_hlo(serialized: bytes) -> str:
    options = _hlo().HloPrintOptions()
    options.print_large_constants = True
    return str(_hlo().HloModule.from_serialized_hlo_module_proto(serialized).to_string(options))


def serialize_hlo(text: str) -> bytes:
    return bytes(_hlo().hlo_module_from_text(text).as_serialized_hlo_module_proto())


def hook_python_dispatch(patches: Patches, launch: Callable[[Executable, Any, tuple[Any, ...]], Any]) -> None:
    """`launch(executable, call, arguments)` must return `call(executable.owner, *arguments)`."""

    def call(owner: Any, *arguments: Any) -> Any:
        return launch(Executable(owner, id(owner.xla_executable)), original, arguments)

    original = patches.wrap(_private("interpreters.pxla").ExecuteReplicated, "__call__", call)


class Dispatch(NamedTuple):
    """What C++ dispatch keeps for a program, as far as we change it."""

    output_tree: Any
    output_types: Sequence[Any]
    layouts: Sequence[Any]  # one for each argument that the program uses


def hook_cpp_dispatch(
    patches: Patches, is_traced: Callable[[int], bool], rewrite: Callable[[int, Dispatch], Dispatch | None]
) -> None:
    """Programs are named by `Executable.key`. Where `rewrite` gives None, the program takes the Python path."""

    def fastpath_data(*fields: Any) -> Any:
        data = original(*fields)
        if not is_traced(id(data.xla_executable)):
            return data
        dispatch = Dispatch(data.out_pytree_def, data.out_avals, data.in_device_local_layouts)
        new = rewrite(id(data.xla_executable), dispatch)
        if new is None:
            return None
        return data._replace(out_pytree_def=new.output_tree, in_device_local_layouts=new.layouts)

    def pmap_data(**fields: Any) -> Any:
        return None if is_traced(id(fields["xla_executable"])) else original_for_pmap(**fields)

    original = patches.wrap(_private("interpreters.pxla"), "MeshExecutableFastpathData", fastpath_data)
    if hasattr(_private("api"), "_PmapFastpathData"):
        original_for_pmap = patches.wrap(_private("api"), "_PmapFastpathData", pmap_data)


class LayoutHook:
    """A stand-in for an argument's layout. No array has it, so C++ dispatch hands the argument to Python."""

    foreign_layout: Any = None

    def __init__(self, callback: Callable[[object], None]) -> None:
        self.callback = callback

    def _to_xla_layout(self, dtype: Any) -> Any:
        return self.foreign_layout


def hook_layouts(patches: Patches) -> None:
    array_type = _private("array").ArrayImpl
    LayoutHook.foreign_layout = _private("lib").xla_client.Layout(tuple(range(33)))

    def shard_args(shardings: Any, layouts: Any, copies: Any, arguments: Any, *rest: Any, **options: Any) -> Any:
        if len(layouts) != 1 or type(layouts[0]) is not LayoutHook:
            return original(shardings, layouts, copies, arguments, *rest, **options)
        argument = arguments[0]
        # C++ would pass a committed array as it is.
        if type(argument) is array_type and argument._committed:
            placed = arguments
        else:
            placed = original(shardings, [None], copies, arguments, *rest, **options)
        layouts[0].callback(argument)
        return placed

    original = patches.wrap(_private("interpreters.pxla"), "shard_args", shard_args)


def dispatch_tree(value: Any) -> Any:
    return _private("tree_util").dispatch_registry.flatten(value, None)[1]


def forget_dispatch() -> None:
    """Make every jitted function ask Python once more how to launch. Nothing is compiled again."""
    _native().PjitFunctionCache.clear_all()


def stack_reader() -> Callable[[], Hashable]:
    """It gives the code and instruction of every frame as one key, in C. None while JAX keeps no tracebacks."""
    reader: Callable[[], Hashable] = _native().Traceback.get_traceback
    return reader


def effect_tokens() -> list[Any]:
    """Arrays that become ready when this thread's programs with ordered effects have run."""
    return [token._buf for token in _private("dispatch").runtime_tokens.current_tokens.values()]


def forget_effects() -> None:
    """Otherwise the next program would raise a cancelled one's error again."""
    _private("dispatch").runtime_tokens.clear()


def local_handles(array: Any) -> list[Any]:
    """Other arrays on the buffers of this one. They do not hinder donation, which deletes them too."""
    return [array._fully_replicated_shard()] if array.sharding.is_fully_replicated else list(array._arrays)


@functools.cache
def tensor_type(shape: tuple[int, ...], dtype: Any) -> str:
    mlir = _private("interpreters.mlir")
    with mlir.make_ir_context(), mlir.ir.Location.unknown():
        return str(mlir.ir.RankedTensorType.get(shape, mlir.dtype_to_ir_type(dtype)))


def compile_unseen(text: str, device: Any) -> Callable[[Sequence[Any]], Any]:
    """A program of one device with one result. JAX's caches, logs and compilation events know nothing of it."""
    import numpy as np

    xla = _private("lib").xla_client
    options = xla.CompileOptions()
    options.device_assignment = xla.DeviceAssignment.create(np.array([[device.id]]))
    options.env_option_overrides = [("xla_gpu_shard_autotuning", False)]  # other ranks may never compile it
    executable = device.client.compile_and_load(text, xla.DeviceList((device,)), options)
    return lambda arrays: executable.execute_sharded(arrays).disassemble_into_single_device_arrays()[0][0]


_ALL_REDUCE = """
module @allranks_first_contact {
  func.func @main() -> tensor<ui32> {
    %id = stablehlo.replica_id : tensor<ui32>
    %sum = "stablehlo.all_reduce"(%id) ({
      ^bb0(%a: tensor<ui32>, %b: tensor<ui32>):
        %c = stablehlo.add %a, %b : tensor<ui32>
        stablehlo.return %c : tensor<ui32>
    }) {replica_groups = dense<> : tensor<0x0xi64>} : (tensor<ui32>) -> tensor<ui32>
    return %sum : tensor<ui32>
  }
}
"""


def all_reduce_unseen(devices: Sequence[Any]) -> None:
    """It goes straight to XLA, so it leaves no record, and works under any options and while a function is traced."""
    import numpy as np

    xla = _private("lib").xla_client
    options = xla.CompileOptions()
    options.num_replicas = len(devices)
    options.device_assignment = xla.DeviceAssignment.create(np.array([[device.id] for device in devices]))
    executable = devices[0].client.compile_and_load(_ALL_REDUCE, xla.DeviceList(tuple(devices)), options)
    for shard in executable.execute_sharded([]).disassemble_into_single_device_arrays()[0]:
        shard.block_until_ready()


def launches_local_data() -> bool:
    """Whether this thread is in pmap or multihost_utils, which pass each host's own data off as global arrays."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        module, function = frame.f_globals.get("__name__"), frame.f_code.co_name
        is_old_pmap = module == "jax._src.api" and function == "cache_miss"
        if is_old_pmap or module in ("jax._src.pmap", "jax.experimental.multihost_utils"):
            return True
    return False


def failed_equality_check(error: BaseException) -> tuple[Any, Any, bool] | None:
    """If `multihost_utils.assert_equal` raised this: this rank's tree, what it was compared with, and whether that has
    the values of all ranks. JAX 0.7 compares with those of rank 0.
    """
    stack = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    own = [frame for frame in stack if frame.f_globals.get("__name__") == "jax.experimental.multihost_utils"]
    if not isinstance(error, AssertionError) or [frame.f_code.co_name for frame in own] != ["assert_equal"]:
        return None
    names = variables(own[0])
    return names["in_tree"], names.get("out", names.get("expected")), "out" in names


def is_committed(array: Any) -> bool:
    return bool(array._committed)


# Compilation


class JitCall(NamedTuple):
    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    static_positions: tuple[int, ...]
    static_names: tuple[str, ...]


def jit_call_in_progress() -> JitCall | None:
    for frame, _ in itertools.islice(traceback.walk_stack(sys._getframe(1)), 40):
        if frame.f_code.co_name in ("cache_miss", "jit_trace") and frame.f_code.co_filename.endswith("pjit.py"):
            names = variables(frame)
            jitted = names.get("jit_func")
            function, info = (jitted._fun, jitted._jit_info) if jitted else (names["fun"], names["jit_info"])
            call = JitCall(function, names["args"], names["kwargs"], info.static_argnums, info.static_argnames)
            return _pmap_call(frame) or call if getattr(function, "__name__", "") == "_fun" else call
    return None


def _pmap_call(inner: FrameType) -> JitCall | None:
    """pmap jits a wrapper of its own, called `_fun`, around the user's function."""
    for frame, _ in itertools.islice(traceback.walk_stack(inner), 10):
        if frame.f_code.co_name == "wrapped" and frame.f_globals.get("__name__") == "jax._src.pmap":
            names = variables(frame)
            if "infer_params" in names:
                given = inspect.getclosurevars(names["infer_params"]).nonlocals
                function, static = given["wrapped_fun"].f, given["static_broadcasted_tuple"]
                return JitCall(function, names["args"], names["kwargs"], static, ())
    return None


def unregister_listeners(start: object, end: object) -> None:
    monitoring = _private("monitoring")
    monitoring._scalar_listeners.remove(start)
    monitoring._event_time_span_listeners.remove(end)


# The coordination service


def client_class() -> Any:
    return _native().DistributedRuntimeClient


def client() -> Any:
    return _private("distributed").global_state.client


def process() -> tuple[int, int] | None:
    """This process's rank and the number of ranks, once jax.distributed is initialised. Starts no backend."""
    state = _private("distributed").global_state
    return (state.process_id, state.num_processes) if state.client else None


def backend_is_up() -> bool:
    return bool(_private("xla_bridge").backends_are_initialized())


def default_backend() -> Any:
    """JAX's own functions for this must not be called while one of them starts the backend."""
    return _private("xla_bridge")._default_backend


def around_backend_start(patches: Patches, context: Callable[[], AbstractContextManager[None]]) -> None:
    """JAX starts its backends inside `context`. Other threads that need one wait until that has ended."""
    lock = threading.RLock()

    def backends() -> Any:
        with lock, nullcontext() if backend_is_up() else context():
            return original()

    original = patches.wrap(_private("xla_bridge"), "backends", backends)


def for_each_backend(patches: Patches, action: Callable[[Any], None]) -> None:
    """Call `action` with the backends that are up, and with each later one before the next starts."""

    def start(platform: str) -> Any:
        backend = original(platform)
        action(backend)
        return backend

    original = patches.wrap(_private("xla_bridge"), "_init_backend", start)
    for backend in list(_private("xla_bridge")._backends.values()):
        action(backend)


def distributed_state_class() -> Any:
    """Its `initialize` and `shutdown` do the work of the functions in jax.distributed."""
    return _private("distributed").State


def before_connecting(patches: Patches, action: Callable[[str, int, int], None]) -> None:
    """Call `action` with the coordinator, rank and size that `initialize` was given, or has detected."""

    def make_client(address: str, rank: int, *args: Any, **kwargs: Any) -> Any:
        action(address, rank, _private("distributed").global_state.num_processes)
        return original(address, rank, *args, **kwargs)

    original = patches.wrap(_native(), "get_distributed_runtime_client", make_client)


def start_coordinator(address: str, size: int, heartbeat_seconds: int) -> Any:
    return _native().get_distributed_runtime_service(address, size, heartbeat_timeout=heartbeat_seconds)


def use_external_coordinator(patches: Patches) -> None:
    """Rank 0 would host the service, and take all ranks with it when it dies."""
    patches.set(_native(), "get_distributed_runtime_service", lambda *args, **kwargs: None)


def bind_gloo(patches: Patches, address: str) -> None:
    """Gloo listens on the host name's address, and JAX has no option for it."""

    def make(*args: Any, **kwargs: Any) -> Any:
        return original(*args, **{**kwargs, "hostname": address})

    original = patches.wrap(_native(), "make_gloo_tcp_collectives", make)


def forget_rendezvous() -> None:
    """Remove what the old CPU backends told each other, so that new ones can meet."""
    for prefix in ("cpu:gloo", "cpu:local_topology", "cpu:global_topology"):
        client().key_value_delete(prefix)


def drop_backends() -> None:
    forget_effects()
    _private("api").clear_backends()


def salt_fingerprints(patches: Patches, salt: str) -> None:
    """Change the fingerprint of every later program.

    Where gloo pairs by fingerprint, it also pairs by the number of launches with that fingerprint. That count outlives
    the backend, so a launch that only some ranks made would part them for good.
    """

    def compile_salted(backend: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
        ir, attributes, name = _private("lib.mlir").ir, module.operation.attributes, "mhlo.frontend_attributes"
        with module.context:
            given = {each.name: each.attr for each in attributes.get(name) or ()}
            attributes[name] = ir.DictAttr.get({"allranks_salt": ir.StringAttr.get(salt), **given})
        return original(backend, module, *args, **kwargs)

    original = patches.wrap(_private("compiler"), "compile_or_get_cached", compile_salted)


def ambient_mesh() -> Any:
    return _private("mesh").get_concrete_mesh()
