"""The workflows that Kuntur, DAGMan and HyperQueue are timed on. A workflow is the list of each node's parents."""

Workflow = list[list[int]]

LAYER_WIDTH = 1000
SUBMIT_FILE = "executable = /bin/true\nshould_transfer_files = NO\nqueue\n"


def build_chain(length: int) -> Workflow:
    return [[]] + [[index] for index in range(length - 1)]


def build_fan(width: int) -> Workflow:
    return [[], *[[0]] * width, list(range(1, width + 1))]


def build_layers(node_count: int) -> Workflow:
    """Each node after the first layer has one parent in the previous layer."""
    return [[index - LAYER_WIDTH] if index >= LAYER_WIDTH else [] for index in range(node_count)]


def format_dag(workflow: Workflow, is_noop: bool = False) -> str:
    """The nodes use `true.sub`. A NOOP node also has a VARS line."""
    lines = []
    for index in range(len(workflow)):
        lines += [f"JOB n{index} true.sub NOOP", f'VARS n{index} index="{index}"'] if is_noop else [f"JOB n{index} true.sub"]
    for index, parents in enumerate(workflow):
        if parents:
            lines.append(f"PARENT {' '.join(f'n{parent}' for parent in parents)} CHILD n{index}")
    return "\n".join([*lines, ""])


def format_bipartite_dag(side_count: int) -> str:
    """Returns NOOP nodes and one PARENT line with `side_count` nodes on each side."""
    parents, children = (" ".join(f"n{index}" for index in range(start, start + side_count)) for start in (0, side_count))
    return format_dag([[]] * (2 * side_count), is_noop=True) + f"PARENT {parents} CHILD {children}\n"
