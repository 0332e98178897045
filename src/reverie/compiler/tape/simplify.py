"""Drops the operations of a trace that repeat an earlier one, or whose results nothing reads."""

import collections
import dataclasses
from collections.abc import Hashable

from reverie.compiler.tracing.trace import Buffer, Node, Trace, View, mapped, views_in


def simplified(trace: Trace) -> tuple[dict[int, Node], list[View]]:
    """The nodes that are left, by their place in the trace, and the outputs."""
    nodes, outputs = _without_repeats(trace)
    needed = {view.buffer for view in outputs}
    kept = []
    for index, node in reversed(nodes.items()):
        if node.must_run or any(view.buffer.storage is not None or view.buffer in needed for view in node.writes):
            needed.update(view.buffer for view in views_in((node.arguments, node.keywords)))
            kept.append((index, node))
    return dict(reversed(kept)), outputs


def _without_repeats(trace: Trace) -> tuple[dict[int, Node], list[View]]:
    """Only a result that is written once can stand in for another."""
    writes = collections.Counter(view.buffer for node in trace.nodes for view in node.writes)
    versions: collections.Counter[Buffer] = collections.Counter()
    replaced: dict[Buffer, Buffer] = {}
    earlier: dict[Hashable, Node] = {}
    nodes = {}

    def current(view: View) -> View:
        return view._replace(buffer=replaced[view.buffer]) if view.buffer in replaced else view

    for index, node in enumerate(trace.nodes):
        read = [view.buffer for view in views_in((node.arguments, node.keywords))]
        if not replaced.keys().isdisjoint(read):
            arguments, keywords = mapped(current, (node.arguments, node.keywords))
            node = dataclasses.replace(node, arguments=arguments, keywords=keywords)
            read = [replaced.get(buffer, buffer) for buffer in read]
        if not node.must_run and all(view.buffer.storage is None and writes[view.buffer] == 1 for view in node.writes):
            layouts = tuple(view[1:] for view in node.writes)
            key = (node.operation, node.arguments, node.keywords, layouts, *[versions[buffer] for buffer in read])
            if (first := earlier.setdefault(key, node)) is not node:
                replaced |= {view.buffer: same.buffer for view, same in zip(node.writes, first.writes, strict=True)}
                continue
        versions.update(view.buffer for view in node.writes)
        nodes[index] = node
    return nodes, [*map(current, trace.outputs)]
