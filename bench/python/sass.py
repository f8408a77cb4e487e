"""A cubin's machine code as blocks, and the costliest way through a loop or a kernel of it.

A block is cold if it makes a call, or has the event by which the templates mark a rare path.
"""

import re
import subprocess
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import networkx as nx

INSTRUCTION = re.compile(r"/\*[0-9a-f]+\*/\s+(@\S+ )?\s*([\w.]+)(.*);")
LABEL = re.compile(r"^(\S+):$")
COLD, FINAL = ("CALL", "PMTRIG", "BPT"), ("EXIT", "RET", "BPT")


@dataclass
class Instruction:
    opcode: str
    is_conditional: bool
    target: str | None

    @property
    def name(self) -> str:
        return self.opcode.partition(".")[0]


def read_kernels(nvdisasm: Path, cubin: Path) -> dict[str, nx.DiGraph]:
    listing = subprocess.check_output([nvdisasm, "-c", cubin], text=True)
    sections = re.split(r"^\.text\.(\w+):$", listing, flags=re.MULTILINE)
    return {
        name: warm_blocks(text) for name, text in zip(sections[1::2], sections[2::2], strict=True)
    }


def read_blocks(text: str) -> tuple[list[list[Instruction]], dict[str, int]]:
    blocks: list[list[Instruction]] = [[]]
    labels = {}
    for line in text.splitlines():
        if found := LABEL.match(line):
            blocks.append([])
            labels[found[1]] = len(blocks) - 1
        elif found := INSTRUCTION.search(line):
            guard, opcode, operands = found.groups()
            opcode = "NOP" if guard == "@!PT " else opcode
            target = re.search(r"`\((\S+)\)", operands) if opcode.startswith("BRA") else None
            has_condition = bool(
                guard or (target and re.search(r"U?[PR]\d", operands[: target.start()]))
            )
            blocks[-1].append(Instruction(opcode, has_condition, target and target[1]))
            if target or blocks[-1][-1].name in FINAL:
                blocks.append([])
    return blocks, labels


def warm_blocks(text: str) -> nx.DiGraph:
    """Each node has its `code`. Node 0 is the entry."""
    blocks, labels = read_blocks(text)
    graph = nx.DiGraph()
    graph.add_nodes_from((number, {"code": code}) for number, code in enumerate(blocks))
    for number, code in enumerate(blocks):
        last = code[-1] if code else None
        if last and last.target:
            graph.add_edge(number, labels[last.target])
        stops = last and not last.is_conditional and (last.target or last.name in FINAL)
        if not stops and number + 1 < len(blocks):
            graph.add_edge(number, number + 1)
    graph.remove_nodes_from(
        number
        for number, code in enumerate(blocks)
        if any(each.name in COLD and not each.is_conditional for each in code)
    )
    return graph.subgraph(nx.descendants(graph, 0) | {0}).copy()


def back_edges(graph: nx.DiGraph) -> list[tuple[int, int]]:
    dominators = nx.DiGraph(
        (above, node) for node, above in nx.immediate_dominators(graph, 0).items()
    )
    return [(u, v) for u, v in graph.edges if nx.has_path(dominators, v, u)]


def longest_way(graph: nx.DiGraph, start: int, ends: list[int]) -> Counter[str]:
    """The opcodes on it. Each loop on the way counts once."""
    forward = nx.DiGraph()
    skipped = set(graph.graph["back_edges"])
    forward.add_weighted_edges_from(
        (u, v, -len(graph.nodes[v]["code"])) for u, v in graph.edges if (u, v) not in skipped
    )
    forward.add_weighted_edges_from((end, "end", 0) for end in ends)
    way = nx.bellman_ford_path(forward, start, "end")[:-1]
    return Counter(each.opcode for node in way for each in graph.nodes[node]["code"])


def whole_kernel(graph: nx.DiGraph) -> Counter[str]:
    graph.graph["back_edges"] = back_edges(graph)
    exits = [n for n, code in graph.nodes(data="code") if code and code[-1].name == "EXIT"]
    return longest_way(graph, 0, exits)


def loops(graph: nx.DiGraph) -> list[Counter[str]]:
    """One turn of each, the shortest first."""
    graph.graph["back_edges"] = edges = back_edges(graph)
    heads = {head for _, head in edges}
    turns = [longest_way(graph, head, [u for u, v in edges if v == head]) for head in heads]
    return sorted(turns, key=Counter.total)
