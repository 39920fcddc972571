"""A roofline model of an optimized XLA program on an H100, read from its HLO text.

A kernel's time is the launch overhead plus the larger of its memory time and its matrix product
time. The model ignores that cuDNN and cuBLAS run some shapes below the assumed rates.
"""

import dataclasses
import math
import re
from collections.abc import Iterator
from typing import NamedTuple

LAUNCH_SECONDS = 2e-6
BYTES_PER_SECOND = 2.7e12
FLOPS_PER_SECOND = {"float32": 45e12, "tf32": 250e12, "bfloat16": 500e12}

_NO_KERNEL_OPCODES = (
    "parameter",
    "constant",
    "tuple",
    "get-tuple-element",
    "bitcast",
    "opt-barrier",
)
_PARTIAL_READ_OPCODES = ("slice", "dynamic-slice", "gather")
_COMPUTATION_PATTERN = re.compile(r"^(ENTRY )?%(\S+) [^\n]*\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
_INSTRUCTION_PATTERN = re.compile(r"%(\S+) = (.+?) ([a-z][\w-]*)\(([^)]*)\)(.*)")
_ARRAY_PATTERN = re.compile(r"\b(pred|[a-z]+(\d+))\[([\d,]*)\]")


class ArrayType(NamedTuple):
    """The dtype, shape and size of an array in the HLO text."""

    dtype: str
    shape: tuple[int, ...]
    byte_count: int


@dataclasses.dataclass(frozen=True, eq=False)
class Instruction:
    """An HLO instruction. `attributes` is the unparsed text after its operands."""

    opcode: str
    results: list[ArrayType]
    operands: list["Instruction"]
    attributes: str

    def find_attribute(self, pattern: str) -> str:
        """Searches the attributes.

        Args:
            pattern: A regular expression with one group.

        Returns:
            The text of the group, or the empty string if there is no match.
        """
        match = re.search(pattern, self.attributes)
        return match[1] if match else ""

    def count_bytes(self) -> int:
        """Returns the total size of the results, excluding a library call's workspace."""
        results = self.results[:1] if self.opcode == "custom-call" else self.results
        return sum(array.byte_count for array in results)


class Kernel(NamedTuple):
    """An instruction that runs on the device, with its bytes and time summed over launches."""

    name: str
    launch_count: int
    byte_count: int
    seconds: float


def list_kernels(hlo_text: str) -> list[Kernel]:
    """Estimates the cost of each kernel of a compiled program.

    Args:
        hlo_text: The optimized HLO text of the program.

    Returns:
        The kernels in program order. A loop with an unknown trip count counts as one iteration.
    """
    computations = _parse_computations(hlo_text)

    def visit_computation(computation: str, launch_count: int) -> Iterator[Kernel]:
        for instruction in computations[computation]:
            callee = instruction.find_attribute(r"\b(?:body|calls|to_apply)=%([\w.-]+)")
            opcode = instruction.opcode.removesuffix("-start")
            if opcode in _NO_KERNEL_OPCODES or opcode.endswith("-done"):
                continue
            if opcode in ("while", "call", "async"):
                trip_count = instruction.find_attribute(r'known_trip_count":\{"n":"(\d+)')
                yield from visit_computation(callee, launch_count * int(trip_count or 1))
                continue
            if opcode == "fusion":
                body = computations[callee]
                byte_count = _count_fusion_bytes(body)
            else:
                body = [instruction]
                byte_count = sum(x.count_bytes() for x in (instruction, *instruction.operands))
            seconds = max(byte_count / BYTES_PER_SECOND, sum(map(_estimate_product_seconds, body)))
            total_seconds = launch_count * (LAUNCH_SECONDS + seconds)
            name = _format_kernel_name(instruction)
            yield Kernel(name, launch_count, launch_count * byte_count, total_seconds)

    return list(visit_computation("ENTRY", 1))


def _parse_computations(hlo_text: str) -> dict[str, list[Instruction]]:
    computations = {}
    for is_entry, name, body in _COMPUTATION_PATTERN.findall(hlo_text):
        by_name: dict[str, Instruction] = {}
        for result_name, result_type, opcode, arguments, attributes in _INSTRUCTION_PATTERN.findall(
            body
        ):
            results = []
            for dtype, bits, sizes in _ARRAY_PATTERN.findall(result_type):
                shape = tuple(int(size) for size in sizes.split(",") if size)
                results.append(ArrayType(dtype, shape, math.prod(shape) * int(bits or 8) // 8))
            operands = [by_name[operand] for operand in re.findall(r"%([\w.-]+)", arguments)]
            by_name[result_name] = Instruction(opcode, results, operands, attributes)
        computations["ENTRY" if is_entry else name] = list(by_name.values())
    return computations


def _count_fusion_bytes(body: list[Instruction]) -> int:
    """Counts the bytes that a fusion reads and writes. A slice counts only its elements."""

    def count_read_bytes(source: Instruction) -> int:
        byte_count = 0
        for user in (x for x in body if source in x.operands):
            is_first_operand = user.operands[0] is source
            if user.opcode == "bitcast":
                byte_count += count_read_bytes(user)
            elif is_first_operand and user.opcode in _PARTIAL_READ_OPCODES:
                byte_count += user.count_bytes()
            elif not (is_first_operand and user.opcode == "dynamic-update-slice"):
                byte_count += source.count_bytes()
        return min(byte_count, source.count_bytes())

    def count_written_bytes(result: Instruction) -> int:
        if result.opcode in ("tuple", "bitcast"):
            return sum(map(count_written_bytes, result.operands))
        is_in_place = result.opcode == "dynamic-update-slice"
        return (result.operands[1] if is_in_place else result).count_bytes()

    parameters = (x for x in body if x.opcode == "parameter")
    return sum(map(count_read_bytes, parameters)) + count_written_bytes(body[-1])


def _estimate_product_seconds(instruction: Instruction) -> float:
    """Returns the time of a matrix product or a convolution, or 0 for another instruction."""
    target = instruction.find_attribute(r'custom_call_target="__(cublas|cudnn\$conv\w*)')
    if not target and instruction.opcode != "dot":
        return 0.0
    left, right, result = (x.results[0] for x in (*instruction.operands[:2], instruction))
    if target.startswith("cudnn"):
        is_kernel_gradient = target.endswith("Filter")
        output = left if target.endswith("Input") else right if is_kernel_gradient else result
        kernel = result if is_kernel_gradient else right
        output_axis = instruction.find_attribute(r"dim_labels=\w+_(\w+)->").index("o")
        fan_in = math.prod(kernel.shape) // kernel.shape[output_axis]
        product_count = math.prod(output.shape) * fan_in
    else:
        axes = re.findall(r"\d+", instruction.find_attribute(r"lhs_contracting_dim\w+(.*?[]}])"))
        product_count = math.prod(result.shape) * math.prod(left.shape[int(x)] for x in axes)
    is_highest = "highest" in instruction.attributes.lower()
    precision = "bfloat16" if left.dtype == "bf16" else "float32" if is_highest else "tf32"
    return 2 * product_count / FLOPS_PER_SECOND[precision]


def _format_kernel_name(instruction: Instruction) -> str:
    kind = instruction.find_attribute(r'custom_call_target="([^"]+)"') or instruction.opcode
    source = instruction.find_attribute(r'op_name="[^"]*?([^"/]*)"')
    shapes = " ".join(f"{x.dtype}{list(x.shape)}" for x in instruction.results[:2])
    return f"{kind} {source} {shapes}"
