"""The ops as torch sees them: opcheck, inference mode, device queries, graphs and streams."""

from itertools import takewhile

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ops.batches import Batch, call
from ops.calls import (
    FUNCTIONS,
    REQUEST_OPS,
    assert_same_tensors,
    every_function,
    tensors_in,
    valid_arguments,
)
from ops.tensors import assert_same_bits

PLAIN = {"out": None, "alibi_slopes": None}


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.calls.append((func, args))
        return func(*args, **(kwargs or {}))

    def ours(self):
        return [(func, args) for func, args in self.calls if func.namespace != "aten"]


@pytest.mark.parametrize(
    "op",
    [
        *FUNCTIONS,
        "decode_plain",
        *REQUEST_OPS,
    ],
)
def test_opcheck(backend, op):
    if op == "decode_plain":
        op, arguments = "decode", valid_arguments(backend, "decode") | PLAIN
    else:
        arguments = valid_arguments(backend, op, "fp8")
        arguments |= {"return_lse": True} if op == "decode" else {}
    with Recorder() as recorder:
        call(backend, op, arguments)
    # The other checks trace the binding, which the emulators share with the CPU.
    checks = {"test_utils": "test_schema"} if backend.name not in ("cpu", "cuda", "mps") else {}
    (ours,) = recorder.ours()
    assert set(torch.library.opcheck(*ours, **checks).values()) == {"SUCCESS"}


@pytest.mark.parametrize("op", REQUEST_OPS)
def test_one_op_serves_all_and_copies_nothing(backend, op):
    arguments = valid_arguments(backend, op)
    with Recorder() as recorder:
        call(backend, op, arguments)
    assert [func.overloadpacket for func, _ in recorder.ours()] == [backend.package.ops.attend]
    before = takewhile(lambda func: func.namespace == "aten", (func for func, _ in recorder.calls))
    assert all("empty" in func.name() for func in before)


@pytest.mark.parametrize("changes", [{}, PLAIN], ids=["options", "plain"])
def test_decode_is_one_dispatch(backend, changes):
    arguments = valid_arguments(backend, "decode") | changes
    with Recorder() as recorder:
        backend.package.decode(**arguments)
    assert len(recorder.calls) == 1


@every_function
def test_inference_mode(backend, op):
    expected = call(backend, op, valid_arguments(backend, op))
    with torch.inference_mode():
        assert_same_tensors(call(backend, op, valid_arguments(backend, op)), expected)


def test_device_queries(backend):
    ops = backend.package.ops
    if not backend.gpu:
        pytest.skip("needs a GPU or an emulator")
    shared_memory = ops.get_max_shared_memory_per_block_device_attribute(0)
    assert 16 * 1024 <= shared_memory <= 1024 * 1024
    with pytest.raises(RuntimeError):
        ops.get_max_shared_memory_per_block_device_attribute(1000)
    if backend.device == "cuda" and torch.version.hip is None:
        multiprocessors = torch.cuda.get_device_properties(0).multi_processor_count
        assert (
            ops.get_device_attribute(16, 0) == ops.get_device_attribute(16, -1) == multiprocessors
        )
        assert ops.get_device_attribute(97, 0) == shared_memory


@pytest.fixture
def cuda(backend):
    if backend.device != "cuda":
        pytest.skip("needs a CUDA or ROCm GPU")
    return backend


@every_function
@pytest.mark.parametrize("kv_cache_dtype", ["auto", "fp8"])
def test_cuda_graph(cuda, op, kv_cache_dtype):
    expected = call(cuda, op, valid_arguments(cuda, op, kv_cache_dtype))
    arguments = valid_arguments(cuda, op, kv_cache_dtype)
    untouched = [tensor.clone() for tensor in tensors_in(arguments)]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = call(cuda, op, arguments)
    assert_same_tensors(arguments, {"untouched": untouched})
    graph.replay()
    assert_same_tensors(result, expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["32", "16"])
def test_cuda_graph_follows_new_lengths(cuda, dtype):
    """A split chosen at capture must serve every later length."""
    batch = Batch.random(cuda, [5000, 4000], (8, 2), 128, dtype)
    arguments = cuda.put(batch.arguments("decode"))
    call(cuda, "decode", arguments)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call(cuda, "decode", arguments)
    for lengths in ([5000, 4000], [1, 0], [700, 3999], [5000, 4000]):
        arguments["seq_lens"].copy_(torch.tensor(lengths))
        graph.replay()
        assert_same_bits(arguments["out"], cuda.package.decode(**arguments | {"out": None}))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["32", "16"])
def test_cuda_graph_follows_new_offsets(cuda, dtype):
    batch = Batch.random(cuda, [(300, 5000), (1, 4000)], (8, 2), 128, dtype)
    arguments = cuda.put(batch.arguments("attend"))
    call(cuda, "attend", arguments)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call(cuda, "attend", arguments)
    for offsets, lengths in [
        ([0, 1, 301], [70, 4000]),
        ([0, 1, 2], [5000, 1]),
        ([0, 0, 150], [0, 150]),
    ]:
        arguments["cu_seqlens_q"].copy_(torch.tensor(offsets))
        arguments["seq_lens"].copy_(torch.tensor(lengths))
        graph.replay()
        assert_same_bits(arguments["out"], cuda.package.attend(**arguments | {"out": None}))


@every_function
def test_second_stream(cuda, op):
    """The inputs exist only behind slow work on a side stream, so any other stream is too early."""
    expected = call(cuda, op, valid_arguments(cuda, op))
    arguments = valid_arguments(cuda, op)
    late = [tensor for tensor in tensors_in(arguments) if tensor.is_cuda]
    values = [tensor.clone() for tensor in late]
    for tensor in late:
        tensor.zero_()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        for tensor, value in zip(late, values, strict=True):
            tensor.copy_(value)
        result = call(cuda, op, arguments)
    torch.cuda.synchronize()
    assert_same_tensors(result, expected)


def test_second_gpu(cuda):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    arguments = valid_arguments(cuda, "decode")
    moved = {name: v.to(1) if torch.is_tensor(v) else v for name, v in arguments.items()}
    torch.testing.assert_close(cuda.package.decode(**moved).to(0), cuda.package.decode(**arguments))
    assert torch.cuda.current_device() == 0
    with pytest.raises(RuntimeError, match="dst must be on cuda:0 like src"):
        cuda.package.swap_blocks(arguments["query"], moved["query"], torch.tensor([[0, 0]]))
