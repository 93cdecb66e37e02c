"""Compiling for a GPU that is not there, and counting what the compiled program would do.

It needs jax 0.12.2 with the cuda12 extra. Nothing runs, so XLA does not pick kernels by timing.
"""

import dataclasses
import math
import re
from importlib import metadata

import numpy as np
from jax.experimental import topologies
from jax.sharding import Mesh

LAUNCHED = ("fusion", "custom-call", "copy", "sort", "convolution", "dot")
INSTRUCTION = re.compile(r"\s+(?:ROOT )?%(\S+) = (.*?) ([\w-]+)\((.*?)\)(?:, (.*))?$")


def mesh_of(card):
    """One device of the kind `card`. The CUDA plugin holds each card's description as a string."""
    files = metadata.files("jax-cuda12-pjrt")
    strings = next(file for file in files if file.suffix == ".so").read_binary()
    inside = strings.index(f'device_description_str: "{card}"'.encode())
    text = strings[strings.rindex(b"\0", 0, inside) + 1 : strings.index(b"\0", inside)].decode()
    topology = topologies.get_topology_desc("gpu", "cuda", target_config=text, topology="1x1x1")
    return Mesh(np.array(topology.devices), ("batch",))


@dataclasses.dataclass(frozen=True)
class Instruction:
    kind: str
    result_bytes: int
    operands: list[str]
    attributes: str


def kernels_and_bytes(hlo, in_loop=False):
    """Of a compiled program's text, or with `in_loop` of one turn of its longest loop.

    A kernel reads each operand and writes each result once, so caches are ignored.
    """
    computations = _parse(hlo)
    names = re.findall(r"body=%([\w.-]+)" if in_loop else r"ENTRY %([\w.-]+)", hlo)
    program = max((computations[name] for name in names), key=len)
    kernels = [step for step in program.values() if step.kind in LAUNCHED]

    def moved(kernel):
        fused = re.search(r"calls=%([\w.-]+)", kernel.attributes)
        if kernel.kind == "fusion" and fused:
            return kernel.result_bytes + _bytes_read(computations[fused[1]])
        return kernel.result_bytes + sum(program[name].result_bytes for name in {*kernel.operands})

    return len(kernels), sum(map(moved, kernels))


def _bytes_read(fusion):
    """A step takes its images as a slice of the whole chunk's, and reads no more than that."""

    def read(name):
        users = [step for step in fusion.values() if name in step.operands]
        if all(user.kind == "dynamic-slice" for user in users):
            return min(sum(user.result_bytes for user in users), fusion[name].result_bytes)
        return fusion[name].result_bytes

    return sum(read(name) for name, step in fusion.items() if step.kind == "parameter")


def _parse(hlo):
    computations = {}
    for line in hlo.splitlines():
        if heading := re.match(r"(?:ENTRY )?%(\S+) \(.*\{$", line):
            current = computations[heading[1]] = {}
        elif found := INSTRUCTION.match(line):
            name, shape, kind, operands, attributes = found.groups("")
            operands = re.findall(r"%([\w.-]+)", operands)
            current[name] = Instruction(kind, _shape_bytes(shape), operands, attributes)
    return computations


def _shape_bytes(shape):
    """Of a shape such as `(bf16[640,32]{1,0}, pred[])`. A type's name ends in its bits."""
    return sum(
        int(bits or 8) // 8 * math.prod(map(int, re.findall(r"\d+", sides)))
        for bits, sides in re.findall(r"[a-z]+(\d*)\[([\d,]*)\]", shape)
    )
