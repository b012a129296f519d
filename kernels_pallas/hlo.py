"""Reads the text of an optimised GPU program: what each launch moves and computes, and how often it runs."""

import collections
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

COLLECTIVES = ("all-gather", "all-reduce", "reduce-scatter", "all-to-all", "collective-permute")
NO_LAUNCH = (
    *("parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier"),
    *("after-all", "add-dependency", "partition-id", "replica-id"),
)
HEADER = re.compile(r"(?P<entry>ENTRY )?%?(?P<name>[\w.-]+) \(.*\{$")
INSTRUCTION = re.compile(
    r"\s+(?:ROOT )?%?(?P<name>[\w.-]+) = (?P<type>\(.*?\)|\S+) (?P<opcode>[\w-]+)\((?P<operands>.*?)\)(?P<rest>,.*)?$"
)
Shape = tuple[int, ...]


@dataclass(frozen=True)
class Launch:
    kind: Literal["product", "pass", "kernel", "collective"]  # A pass is any other trip of XLA's through memory.
    name: str  # Of the Mosaic kernel or the collective, or else the opcode.
    trips: int  # Of all the loops around it. A loop whose length depends on the data counts once.
    moved_bytes: int  # Read and written in one trip. For a collective, the larger of its operands and its results.
    result_bytes: int
    shapes: list[Shape]  # Of its results.
    flops: int = 0


class Instruction(NamedTuple):
    type: str
    opcode: str
    operands: list[str]
    attributes: str
    is_root: bool

    def attribute(self, pattern: str) -> str:
        match = re.search(pattern, self.attributes)
        return match[1] if match else ""

    def callee(self, key: str) -> str:
        return self.attribute(rf"\b(?:{key})=%?([\w.-]+)")


Computation = dict[str, Instruction]


def launches(text: str) -> list[Launch]:
    """Lists the launches of the program whose text is `compiled.as_text()`."""
    module: dict[str, Computation] = {}
    entry = current = ""
    for line in text.splitlines():
        if header := HEADER.match(line):
            current, module[header["name"]] = header["name"], {}
            entry = current if header["entry"] else entry
        elif current and (match := INSTRUCTION.match(line)):
            operands, is_root = re.findall(r"%([\w.-]+)", match["operands"]), line.lstrip().startswith("ROOT")
            instruction = Instruction(match["type"], match["opcode"], operands, match["rest"] or "", is_root)
            module[current][match["name"]] = instruction
    return list(_walk(module, entry, 1))


def shapes_of(types: str) -> list[Shape]:
    return [tuple(int(n) for n in sizes.split(",") if n) for sizes in re.findall(r"\w\[([\d,]*)\]", types)]


def bytes_of(types: str) -> int:
    widths = [int(bits or 8) for bits in re.findall(r"[a-z]+(\d*)\w*\[[\d,]*\]", types)]
    return sum(bits * math.prod(shape) for bits, shape in zip(widths, shapes_of(types), strict=True)) // 8


def _walk(module: dict[str, Computation], name: str, trips: int) -> Iterator[Launch]:
    for op in module[name].values():
        if op.opcode == "while":
            count = int(op.attribute(r'"known_trip_count":\{"n":"(\d+)"') or 1)
            yield from _walk(module, op.callee("body"), trips * count)
        elif op.opcode in ("call", "async-start"):
            yield from _walk(module, op.callee("to_apply|calls"), trips)
        elif op.opcode not in NO_LAUNCH and not op.opcode.endswith("-done"):
            yield _launch(module, module[name], op, trips)


def _launch(module: dict[str, Computation], around: Computation, op: Instruction, trips: int) -> Launch:
    read, results = sum(bytes_of(around[name].type) for name in op.operands), op.type
    target, opcode = op.attribute(r'custom_call_target="([^"]+)"'), op.opcode.removesuffix("-start")
    if opcode in COLLECTIVES:
        if opcode != op.opcode:  # The type of a start also holds the operands.
            ends = (x for x in around.values() if x.opcode == f"{opcode}-done" and around[x.operands[0]] is op)
            results = next(ends).type
        return Launch("collective", opcode, trips, max(read, bytes_of(results)), bytes_of(results), shapes_of(results))
    if "cublas" in target:
        results = re.sub(r"\b[su]8\[\d*\]", "", results)  # Its workspace.
    written, shapes = bytes_of(results), shapes_of(results)
    if "mosaic" in target:
        return Launch("kernel", op.attribute(r'op_name="[^"]*?(\w+)/\w+"'), trips, read + written, written, shapes)
    moved = _fusion_bytes(module[op.callee("calls")]) if opcode == "fusion" else read + written
    flops = _flops(module, around, op)
    return Launch("product" if flops else "pass", opcode, trips, moved, written, shapes, flops)


def _flops(module: dict[str, Computation], around: Computation, op: Instruction) -> int:
    """Counts matrix products only."""
    if op.opcode == "fusion":
        fused = module[op.callee("calls")]
        return sum(_flops(module, fused, inner) for inner in fused.values())
    if op.opcode != "dot" and 'custom_call_target="__cublas' not in op.attributes:
        return 0
    axes = re.findall(r"\d+", op.attribute(r"lhs_contracting_dim\w+\W+?[\[{](.*?)[\]}]"))
    left = shapes_of(around[op.operands[0]].type)[0]
    return 2 * math.prod(shapes_of(op.type)[0]) * math.prod(left[int(axis)] for axis in axes)


def _fusion_bytes(fused: Computation) -> int:
    """A fusion reads only the parts of an operand that it slices or gathers, and writes only what it updates."""
    users = collections.defaultdict(list)
    for name, op in fused.items():
        for operand in op.operands:
            users[operand].append(name)

    def read(name: str) -> int:
        whole, parts = bytes_of(fused[name].type), 0
        for user in users[name]:
            opcode, is_first = fused[user].opcode, fused[user].operands[0] == name
            if opcode == "bitcast":
                parts += read(user)
            elif is_first and opcode in ("slice", "dynamic-slice", "gather"):
                parts += bytes_of(fused[user].type)
            elif not (is_first and opcode in ("dynamic-update-slice", "scatter")):
                return whole
        return min(whole, parts) if users[name] else whole

    def written(op: Instruction) -> int:
        match op.opcode:
            case "tuple" | "bitcast":
                return sum(written(fused[name]) for name in op.operands)
            case "dynamic-update-slice":
                return bytes_of(fused[op.operands[1]].type)
            case "scatter":  # It reads each element that it adds to.
                return 2 * bytes_of(fused[op.operands[2]].type)
        return bytes_of(op.type)

    reads = sum(read(name) for name, op in fused.items() if op.opcode == "parameter")
    return reads + sum(written(op) for op in fused.values() if op.is_root)
