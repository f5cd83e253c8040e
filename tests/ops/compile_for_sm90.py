"""Compiles the kernels at the paper's sizes, and prints the bytes of shared memory that each takes."""

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from dist_ad.ops import favor_fused, favor_kernels


def kind(name):
    if name in ("length", "heads"):
        return "i32"
    return "constexpr" if name.isupper() else "*fp32" if name.endswith(("offsets", "weights", "totals")) else "*bf16"


for name in ("peaks", "summarise", "attend", "differentiate"):
    kernel = getattr(favor_kernels, name)
    signature = {argument: kind(argument) for argument in kernel.arg_names}
    aligned = {(n,): [["tt.divisibility", 16]] for n, own in enumerate(signature.values()) if own.startswith("*")}
    for more in [{"DIRECTION": way} for way in (-1, 0, 1)] if "DIRECTION" in signature else [{}]:
        source = ASTSource(kernel, signature, favor_fused.constants(256, 64, torch.bfloat16) | more, aligned)
        compiled = triton.compile(source, GPUTarget("cuda", 90, 32), favor_fused.LAUNCH)
        assert compiled.asm["cubin"]
        print(name, more, compiled.metadata.shared)
